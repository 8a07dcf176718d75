"""What makes two jobs the same job."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from distcap.job.schema import Job, with_data
from distcap.job.secrets import without_secrets

_NOT_FINGERPRINTED = {"output", "run"}


def stored_settings(job: Job, *, with_defaults: bool = True) -> dict[str, Any]:
    """The job as an output records it: without `output`, `run` and secrets."""
    settings = job.model_dump(mode="json", exclude=_NOT_FINGERPRINTED, exclude_defaults=not with_defaults)
    # Filters and templates are the user's own data: a column may be called `token`, and a value may be a URL.
    own: list[dict[str, Any]] = [
        {key: keys.pop(key) for key in ("where", "templates") if key in keys} for keys in _sources(settings)
    ]
    public: dict[str, Any] = without_secrets(settings)
    for keys, kept in zip(_sources(public), own, strict=True):
        keys.update(kept)
    if not with_defaults and public.get("model", {}).get("kwargs") == {}:
        del public["model"]["kwargs"]
    return public


def _sources(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [settings["data"], *settings["data"].get("mix", [])]


def fingerprint(job: Job) -> str:
    """Keys at their defaults are left out, so that a key added later changes no existing fingerprint."""
    text = json.dumps(stored_settings(job, with_defaults=False), sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def is_job_of(stored_fingerprint: str, job: Job) -> bool:
    """A job that a bad row stopped may go on with `skip`: the shards written so far are those of both."""
    return stored_fingerprint in (fingerprint(job), fingerprint(with_data(job, on_bad_row="error")))


def with_budget_of(job: Job, settings: Mapping[str, Any]) -> Job:
    """The job with the training budget of a stored one."""
    budget = {key: settings.get("data", {}).get(key) for key in ("max_tokens", "max_docs")}
    return with_data(job, **budget)


def differences(there: Mapping[str, Any], here: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A phrase for each key on which two jobs' stored settings disagree."""
    for key in {**there, **here}:
        old, new = there.get(key), here.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield f"{prefix}{key}: {_shown(old)} there, {_shown(new)} here"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items() if item) + "}"
    return value if isinstance(value, str) else json.dumps(value)
