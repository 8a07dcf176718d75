"""Turns token ids into the text that each adds. It runs no code that the output names."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from distcap.store.data_plan import TokenPlan

Speller = Callable[[Sequence[int]], list[str]]

_LONGEST_WAIT = 12  # Tokens. Bytes that are not text never complete a character.
_BROKEN = "\ufffd"
_log = logging.getLogger(__name__)


def speller(tokens: TokenPlan | None) -> Speller:
    """Where the tokenizer cannot be had, it gives the ids, and says so."""
    if tokens is None:
        return _as_ids
    try:
        tokenizer = _load(tokens)
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        _log.warning("showing token ids, since the tokenizer %s did not load (%s)", tokens.tokenizer, cause)
        return _as_ids
    return lambda ids: token_texts(lambda run: tokenizer.decode(list(run), skip_special_tokens=False), ids)


def token_texts(decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> list[str]:
    """What each token adds to those before it. A character in several tokens belongs to the last of them."""
    # Decoded alone, a token may lose its leading space, or be a part of a character.
    texts = []
    start = spelt = 0
    for end in range(1, len(ids) + 1):
        after = decode(ids[start:end])
        if after.endswith(_BROKEN) and end - spelt < _LONGEST_WAIT and end < len(ids):
            texts.append("")
            continue
        before = decode(ids[start:spelt])
        texts.append(after[len(before) :] if after.startswith(before) else decode(ids[spelt:end]))
        start, spelt = spelt, end
    return texts


def _as_ids(ids: Sequence[int]) -> list[str]:
    return [f" {token}" for token in ids]


def _load(tokens: TokenPlan) -> Any:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from tokenizers import Tokenizer

    name = tokens.tokenizer
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError("there is no such folder")
    try:
        # tokenizer.json is data, and loads in a fraction of the seconds that importing transformers takes.
        local = os.path.isabs(name)
        path = (
            f"{name}/tokenizer.json"
            if local
            else hf_hub_download(name, "tokenizer.json", revision=tokens.revision)
        )
        if os.path.isfile(path):
            return Tokenizer.from_file(path)
    except RemoteEntryNotFoundError:
        pass
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=tokens.revision, trust_remote_code=False)
