"""Checks one tar against its receipt, in a single pass over its bytes."""

from collections import deque

import xxhash

from distcap.format.names import JSON_MEMBER, POSITIONS_MEMBER, TOKENS_MEMBER
from distcap.format.plan.job_plan import Plan
from distcap.format.plan.selections import ID_DTYPE
from distcap.format.shard import tar
from distcap.format.shard.receipt import Receipt
from distcap.storage.folder import Folder


def check_tar(folder: Folder, plan: Plan, receipt: Receipt) -> str | None:
    """What is wrong, if anything. The checksum checks the bytes; the headers check the receipt's offsets."""
    headers = _expected_headers(plan, receipt)
    fault = None if headers else "has a receipt whose members do not add up"
    checksum, start, window = xxhash.xxh3_128(), 0, b""
    for chunk in folder.read_in_chunks(receipt.shard.path):
        checksum.update(chunk)
        window += chunk
        while headers and headers[0][0] + len(headers[0][1]) <= start + len(window):
            offset, expected = headers.popleft()
            if not window.startswith(expected, offset - start):
                fault = fault or f"has another member at byte {offset:,} than its receipt says"
        done = min(len(window), headers[0][0] - start) if headers else len(window)
        start, window = start + done, window[done:]
    return "does not match its checksum" if checksum.hexdigest() != receipt.shard.xxh3_128 else fault


def _expected_headers(plan: Plan, receipt: Receipt) -> deque[tuple[int, bytes]]:
    """The headers that the tar must hold, by offset. Empty if the receipt's members do not tile it."""
    entry = receipt.shard
    layout = {member.name: member for hook in plan.hooks.values() for member in hook.layout}
    vectors = plan.selections.vectors
    if set(receipt.members) - {JSON_MEMBER, TOKENS_MEMBER, POSITIONS_MEMBER} != {*layout, *vectors}:
        return deque()
    headers: deque[tuple[int, bytes]] = deque()
    at = 0
    for place, ordinal in enumerate(receipt.ordinals):
        for name, index in receipt.members.items():
            size = index.sizes[place]
            if member := layout.get(name):
                inner = tar.npy_header(member.dtype, (size // member.row_bytes, member.columns))
            else:
                dtype = vectors.get(name, ID_DTYPE)
                inner = b"" if name == JSON_MEMBER else tar.npy_header(dtype, (size // dtype.itemsize,))
            header = tar.member_header(f"{entry.shard.lane.key(ordinal)}.{name}", len(inner) + size) + inner
            if at + len(header) != index.offsets[place]:
                return deque()
            headers.append((at, header))
            at += len(header) + size + len(tar.padding(len(inner) + size))
    headers.append((at, tar.END_OF_ARCHIVE))
    return headers if at + len(tar.END_OF_ARCHIVE) == entry.bytes else deque()
