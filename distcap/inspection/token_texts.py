"""Turns token ids into the text that each adds. It runs no code that the output names."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from distcap.format.plan.data_plan import TokenPlan, vocabulary_digest

TokenDecoder = Callable[[Sequence[int]], list[str]]

_MAX_PENDING = 12  # Tokens. Bytes that are not text never complete a character.
_JSON = "tokenizer.json"
_REPLACEMENT = "\ufffd"
_log = logging.getLogger(__name__)


def token_decoder(tokens: TokenPlan | None) -> TokenDecoder:
    """If the tokenizer cannot be loaded, it warns and gives the ids."""
    if tokens is None or not tokens.tokenizer:
        return _as_ids
    try:
        tokenizer = _load(tokens)
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        _log.warning("showing token ids, since the tokenizer %s cannot be used (%s)", tokens.tokenizer, cause)
        return _as_ids
    return lambda ids: token_texts(lambda run: tokenizer.decode(list(run), skip_special_tokens=False), ids)


def token_texts(decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> list[str]:
    """What each token adds to those before it. A character in several tokens belongs to the last of them."""
    # Decoded alone, a token may lose its leading space, or be a part of a character. tokenizers' DecodeStream
    # raises at a cut character that follows a whole one, drops one at the end, and takes no Python tokenizer.
    texts = []
    start = done = 0
    for end in range(1, len(ids) + 1):
        after = decode(ids[start:end])
        if after.endswith(_REPLACEMENT) and end - done < _MAX_PENDING and end < len(ids):
            texts.append("")
            continue
        before = decode(ids[start:done])
        texts.append(after[len(before) :] if after.startswith(before) else decode(ids[done:end]))
        start, done = done, end
    return texts


def _as_ids(ids: Sequence[int]) -> list[str]:
    return [f" {token}" for token in ids]


def _load(tokens: TokenPlan) -> Any:
    if os.path.isabs(tokens.tokenizer) and not os.path.isdir(tokens.tokenizer):
        raise FileNotFoundError("there is no such folder")
    for load in (_from_json, _through_transformers):
        tokenizer = load(tokens.tokenizer, tokens.revision)
        if tokenizer is not None and vocabulary_digest(tokenizer.get_vocab()) == tokens.vocabulary:
            return tokenizer
    raise ValueError("its vocabulary is no longer the job's")


def _from_json(name: str, revision: str | None) -> Any:
    """In a fraction of the seconds that importing transformers takes. None if there is no tokenizer.json."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from tokenizers import Tokenizer

    try:
        path = f"{name}/{_JSON}" if os.path.isabs(name) else hf_hub_download(name, _JSON, revision=revision)
    except RemoteEntryNotFoundError:
        return None
    return Tokenizer.from_file(path) if os.path.isfile(path) else None


def _through_transformers(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
