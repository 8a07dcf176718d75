"""Reads lists that were saved as text: as JSON, or as Python, NumPy and so pandas print them."""

import ast
import contextlib
import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed

_IDS = re.compile(r"\[?\s*-?\d{1,18}([\s,]+-?\d{1,18})*+[\s,]*\]?", re.ASCII)
_WRAPPER = re.compile(r"\b(?:array|tensor|list|np\.\w+)\(|,\s*dtype=[\w.'<]+|^\s*\(|\)", re.ASCII)
_STARTS_A_LIST = re.compile(r"\s*(?:array\(|tensor\()?\[|\s*\(\{")
_NOT_A_LITERAL = re.compile(
    r"""(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
    r"|(?P<gap>(?<=[\w.}\])])\s+(?=[-\w{\[]))"  # NumPy puts no commas between items.
    r"|(?P<nan>\bnan\b)"
    r"|\b(?:array|tensor|list|np\.\w+)(?=\()|,\s*dtype=[\w.'<]+",
    re.S,
)


def starts_a_list(text: str) -> bool:
    return _STARTS_A_LIST.match(text) is not None


def parsed(value: Any) -> Any:
    """The list or object that a text spells. Any other value comes back as it is."""
    if not isinstance(value, str) or not (starts_a_list(value) or value.lstrip().startswith("{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(_NOT_A_LITERAL.sub(_as_literal, value.strip()))
        return list(literal) if isinstance(literal, tuple) else literal
    return value


def _as_literal(found: re.Match[str]) -> str:
    return {"string": found[0], "gap": ",", "nan": "None"}.get(found.lastgroup or "", "")


def _bare(text: str) -> str:
    return (_WRAPPER.sub("", text) if "(" in text else text).strip()


def spells_ids(text: str) -> bool:
    """Also where their middle was left out, so that such a list is refused and not taken for prose."""
    return _IDS.fullmatch(_bare(text).replace("...", " ")) is not None


def ids_from_text(text: str, *, unwrap: bool) -> NDArray[np.int64]:
    """`unwrap` also reads `tensor([5, 17])` and `[np.int64(5)]`."""
    text = _bare(text) if unwrap else text.strip()
    if text in ("", "[]"):
        return np.empty(0, np.int64)
    if not _IDS.fullmatch(text):
        if "..." in text and spells_ids(text):
            raise Malformed("its ids were saved with '...' in place of most of them; save them as lists")
        raise Malformed(f"{text[:40]!r} is not a list of token ids")
    return np.fromstring(text.strip("[]").replace(",", " "), np.int64, sep=" ")
