"""Retries requests that failed for a transient reason, with jittered back-off and a time limit."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from distcap.errors import DistcapError, FailureError
from distcap.job.secrets import redacted

T = TypeVar("T")

DEFAULT_RETRY_SECONDS = 60.0

_log = logging.getLogger(__name__)
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.25, max=30)
_RATE_LIMIT_SECONDS = 3600  # So that a quota which never comes back ends in an error too.
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_TRANSIENT_S3_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "InternalError"}
_TRANSIENT_ERRNOS = {errno.ESTALE, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN}
# By name, so that none of aiohttp, botocore and httpx has to be imported to recognise its errors.
_TRANSIENT_CLASSES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "NetworkError",
    "RemoteProtocolError",
    "ResponseParserError",
    "TimeoutError",
    "TimeoutException",
}


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those it was raised from: fsspec reports a 503 as a FileNotFoundError."""
    while error is not None:
        yield error
        error = error.__cause__


def _reply(error: BaseException) -> tuple[int | None, Any]:
    """The HTTP status and headers that an error of botocore, httpx or aiohttp carries."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    if response is not None:
        return getattr(response, "status_code", None), getattr(response, "headers", None)
    return getattr(error, "status", None), getattr(error, "headers", None)


def http_status(error: BaseException) -> int | None:
    return next((status for cause in causes(error) if (status := _reply(cause)[0])), None)


def s3_code(error: BaseException) -> str | None:
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return str(response.get("Error", {}).get("Code"))
    return None


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed if it is simply made again."""
    if isinstance(error, DistcapError):
        return False
    for cause in causes(error):
        names = {kind.__name__ for kind in type(cause).__mro__}
        # The Hub's client reports HF_HUB_OFFLINE as a ConnectionError.
        if "OfflineModeIsEnabled" in names or any("SSL" in name and "Cert" in name for name in names):
            return False
        if names & _TRANSIENT_CLASSES or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS:
            return True
        if _reply(cause)[0] in _TRANSIENT_STATUSES:
            return True
    return s3_code(error) in _TRANSIENT_S3_CODES


def _retry_after(error: BaseException | None) -> float:
    for cause in causes(error):
        headers = _reply(cause)[1] or {}
        if value := headers.get("retry-after"):
            try:
                return (
                    float(value)
                    if value.isdigit()
                    else parsedate_to_datetime(value).timestamp() - time.time()
                )
            except ValueError:
                break
        # The Hub's way: no requests remain, and its window ends in t seconds.
        if spent := re.search(r";\s*r=0\s*;\s*t=(\d{1,9})", headers.get("ratelimit", "")):
            return float(spent[1])
    return 0.0


def _rate_limit_wait(error: BaseException | None) -> float:
    """What the Hub demands. Its window is five minutes, and says nothing about its health."""
    for cause in causes(error):
        status, headers = _reply(cause)
        if status == 429 and ("ratelimit" in (headers or {}) or type(cause).__name__ == "HfHubHTTPError"):
            return max(0.0, _retry_after(cause))
    return 0.0


def describe(error: BaseException | None) -> str:
    """The innermost cause, in one line that holds no secret."""
    *_, root = causes(error)
    return redacted(" ".join(str(root).split()))[:300] or type(root).__name__


def retrying(what: str, request: Callable[[], T], seconds: float = DEFAULT_RETRY_SECONDS) -> T:
    """Make a request that is safe to repeat. `what` is a phrase such as "reading s3://bucket/key"."""
    try:
        return request()  # Most succeed at once, and need not pay for the machinery below.
    except Exception as error:
        if not is_transient(error):
            raise
        failures = [error]

    def attempt() -> T:
        if failures:
            raise failures.pop()
        return request()

    def failure(state: tenacity.RetryCallState) -> BaseException | None:
        return state.outcome.exception() if state.outcome else None

    excused = 0.0

    def is_too_late(state: tenacity.RetryCallState) -> bool:
        nonlocal excused
        excused = min(excused + _rate_limit_wait(failure(state)), _RATE_LIMIT_SECONDS if seconds else 0)
        return (state.seconds_since_start or 0) + state.upcoming_sleep - excused >= seconds

    def log(state: tenacity.RetryCallState) -> None:
        _log.warning(
            "%s: %s; trying again in %.1f s", redacted(what), describe(failure(state)), state.upcoming_sleep
        )

    def give_up(state: tenacity.RetryCallState) -> T:
        raise FailureError(
            f"{redacted(what)} still fails after {state.attempt_number} tries ({describe(failure(state))}). "
            "Check the connection and run the same command again; finished shards are kept."
        ) from failure(state)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=lambda state: max(_BACK_OFF(state), _retry_after(failure(state))),
        stop=is_too_late,
        before_sleep=log,
        retry_error_callback=give_up,
    )(attempt)
