"""What every JSON record of an output has in common: a format number, bounds, and a clear refusal."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from distcap.errors import DistcapError, FailureError
from distcap.storage.folder import Folder

FORMAT = 2
ALGORITHM = 2
REPAIR = "Run `distcap verify --repair` on the output, and then the job again."
VERIFY = "Run `distcap verify` on the output."

Split = Literal["train", "validation"]
Natural = Annotated[int, Field(ge=0, lt=2**62)]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class OutputRecord(BaseModel):
    """Must stay readable: a field added later needs a default, and none may change its meaning."""

    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    def to_bytes(self, indent: int | None = None) -> bytes:
        return self.model_dump_json(indent=indent).encode() + b"\n"


class VersionedRecord(OutputRecord):
    format: Literal[1, 2] = 1


class DamageError(FailureError):
    """A stored file is not what its records say. The key is the file, and the subject of the problem."""

    after_key = " "


def when_set() -> Any:
    """A field that is left out while it is None, so that records which do not use it keep their bytes."""
    return Field(default=None, exclude_if=lambda value: value is None)


R = TypeVar("R", bound=OutputRecord)


def damaged(folder: Folder, path: str, problem: str) -> DamageError:
    return DamageError(problem, key=folder.where(path), remedy=REPAIR)


def read_required(folder: Folder, path: str) -> bytes:
    if (content := folder.read_if_present(path)) is None:
        raise damaged(folder, path, "is missing")
    return content


def read_record(kind: type[R], folder: Folder, path: str) -> R:
    return parse_record(kind, read_required(folder, path), folder.where(path))


def find_record(kind: type[R], folder: Folder, path: str) -> R | None:
    raw = folder.read_if_present(path)
    return None if raw is None else parse_record(kind, raw, folder.where(path))


def parse_record(kind: type[R], raw: bytes, where: str) -> R:
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        _refuse_newer(raw, where)
        field = ".".join(map(str, problem["loc"]))[:80]
        detail = f"{field}: {problem['msg']}" if field else problem["msg"]
        raise DamageError(f"is damaged ({detail})", key=where, remedy=VERIFY) from None


def _refuse_newer(raw: bytes, where: str) -> None:
    try:
        fields = dict(json.loads(raw))
    except (ValueError, TypeError, RecursionError):
        return
    for name, known in (("format", FORMAT), ("algorithm", ALGORITHM)):
        if isinstance(found := fields.get(name), int) and found > known:
            raise DistcapError(
                f"{where} has {name} {found}, and this distcap reads up to {known}. Upgrade distcap."
            )
