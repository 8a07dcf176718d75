"""The `demo` source: real text with no download, from the running Python's own documentation."""

import ast
import functools
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import xxhash

from distcap.data.sources.files import RangeFile
from distcap.format.plan.data_plan import Source, SourceFile

DEMO = "demo"

_SHORTEST = 200
_MODULES = """
    _pydecimal _pyio argparse bdb calendar cmd codecs configparser contextlib difflib doctest enum fractions
    ftplib functools gzip heapq imaplib inspect ipaddress mailbox optparse os pdb pickle pickletools platform
    queue random selectors shutil smtplib socket socketserver statistics subprocess tarfile tempfile textwrap
    threading timeit traceback typing weakref
"""


def _documents() -> Iterator[dict[str, str]]:
    from pydoc_data.topics import topics

    for title, text in sorted(topics.items()):
        yield {"text": text.strip(), "title": title, "kind": "topic"}
    for module in _MODULES.split():
        # Parsed, never imported, so that no module's side effects run.
        path = Path(sysconfig.get_path("stdlib"), f"{module}.py")
        for node in _definitions(ast.parse(path.read_bytes() if path.is_file() else "")):
            text = ast.get_docstring(node) or ""
            if len(text) >= _SHORTEST:
                title = module if isinstance(node, ast.Module) else f"{module}.{node.name}"
                yield {"text": text, "title": title, "kind": "docstring"}


def _definitions(
    node: ast.Module | ast.ClassDef | ast.FunctionDef,
) -> Iterator[ast.Module | ast.ClassDef | ast.FunctionDef]:
    yield node
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from _definitions(child)


@functools.cache
def demo_content() -> bytes:
    by_text = {document["text"]: document for document in _documents()}  # Some topics are repeated.
    return "".join(json.dumps(document) + "\n" for document in by_text.values()).encode()


def demo_source() -> Source:
    content = demo_content()
    file = SourceFile(name=DEMO, format="json", size=len(content), digest=xxhash.xxh3_64_hexdigest(content))
    return Source(folders=[""], files=[file])


class DemoFile(RangeFile):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(DEMO, file, retry_seconds=0)
        if demo_source().files[0].digest != file.digest:
            raise self.changed(
                "it is made from Python's documentation, and this is another version of Python"
            )

    def _fetch(self, start: int, end: int) -> bytes:
        return demo_content()[start:end]
