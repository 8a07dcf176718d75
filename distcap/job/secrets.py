"""Keeps credentials out of everything that is stored or logged."""

import re
from typing import Any

_URL = re.compile(r"\b([a-z][a-z0-9+]{0,15}://)(?:[^/\s'\"]*@)?([^\s'\"?]*)(\?[^\s'\"]*=[^\s'\"]*)?", re.I)
_SIGNATURE = re.compile(r"[?&][\w-]*(sig|signature|token|key|credential|secret|password|auth|code)=", re.I)
_SECRET_KEY = re.compile(
    r"(use_auth_|hf_|access_|api_|auth_)?token|(api_|access_)key|.*secret.*|password", re.I
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def _public_url(url: re.Match[str]) -> str:
    scheme, rest, query = url[1], url[2], url[3] or ""
    # A signed query goes whole, since its dates change each time the URL is signed again.
    return scheme + rest + ("" if _SIGNATURE.search(query) else query)


def redacted(text: str) -> str:
    """The text without Hub tokens, and with no user, password or signature in its URLs."""
    return _HUB_TOKEN.sub("hf_...", _URL.sub(_public_url, text))


def without_secrets(value: Any) -> Any:
    """Free-form options without the keys that hold credentials."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not _SECRET_KEY.fullmatch(key)}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return redacted(value) if isinstance(value, str) else value
