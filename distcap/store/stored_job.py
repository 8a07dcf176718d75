"""The job's settings as a plan or a manifest holds them."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from distcap.store.records import Natural, Record


class _Data(Record):
    source: list[str] = Field(default_factory=list)
    max_tokens: Natural | None = None
    max_docs: Natural | None = None
    validation_tokens: Natural = 0


class _Sections(Record):
    """Only what readers go by. The job's own schema would refuse a key that a later version adds."""

    model: dict[str, Any] | None = None
    data: _Data = Field(default_factory=_Data)
    tokens: dict[str, Any] = Field(default_factory=dict)
    capture: dict[str, Any] = Field(default_factory=dict)


def _readable(settings: dict[str, Any]) -> dict[str, Any]:
    _Sections.model_validate(settings, strict=True)
    return settings


StoredJob = Annotated[dict[str, Any], AfterValidator(_readable)]
