"""Keeps credentials out of everything that is stored or logged."""

import re
from typing import Any

_URL = re.compile(r"\b([a-z][a-z0-9+]{0,15}://)([^/\s'\"]*@)?([^\s'\"?]*)(\?[^\s'\"]*=[^\s'\"]*)?", re.I)
_SIGNATURE = re.compile(r"[?&][\w-]*(sig|signature|token|key|credential|secret|password|auth|code)=", re.I)
_SECRET_KEY = re.compile(
    r"((.*[_-])?(auth|hf|hub|access|api|session|security|bearer|refresh|sas)[_-]?)?token"
    r"|(.*[_-])?(api|access|account|private)[_-]?key([_-]id)?"
    r"|.*(secret|password).*|authorization|credentials?|connection_string",
    re.I,
)
# Before the @, these name a container rather than a user.
_AZURE_SCHEMES = ("abfs://", "abfss://", "az://")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def _public_url(url: re.Match[str]) -> str:
    scheme, user, rest, query = url.groups("")
    container = user if scheme in _AZURE_SCHEMES and ":" not in user else ""
    # A signed query goes whole, since its dates change each time the URL is signed again.
    return scheme + container + rest + ("" if _SIGNATURE.search(query) else query)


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


def message_of(error: BaseException) -> str:
    """Another library's message, fit to stand inside one of ours."""
    return redacted(" ".join(str(error).split()))[:400].rstrip(".")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"
