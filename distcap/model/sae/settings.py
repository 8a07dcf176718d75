"""An SAE's cfg.json, read so that no setting can pass unnoticed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from distcap.errors import DistcapError


class Settings:
    def __init__(self, path: Path, values: object) -> None:
        if not isinstance(values, dict):
            raise DistcapError(f"{path} has {values!r:.60} where settings should be.")
        self.path = path
        self._left: dict[str, Any] = dict(values)

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            return cls(path, json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise DistcapError(f"cannot read {path} ({error}). Save or download it again.") from None

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str) -> Any:
        return self._left.pop(key, None)

    def section(self, key: str) -> "Settings":
        return Settings(self.path, self.take(key) or {})

    def choice(self, key: str, *implemented: object) -> Any:
        """One of the implemented values. A setting that is absent or null has the first."""
        value = self.take(key)
        if value is not None and value not in implemented:
            raise self.refusal(key, value)
        return implemented[0] if value is None else value

    def count(self, key: str, most: int) -> int:
        value = self.take(key)
        if not isinstance(value, int) or not 1 <= value <= most:
            raise DistcapError(
                f"{key} is {json.dumps(value)} in {self.path}, but the weights allow "
                f"1 to {most:,}. Check that the two files belong together."
            )
        return value

    def require_all_taken(self, harmless: Collection[str] = ()) -> None:
        for key, value in self._left.items():
            if key not in harmless:
                raise self.refusal(key, value)

    def refusal(self, key: str, value: object) -> DistcapError:
        return DistcapError(
            f"{self.path} sets {key} to {json.dumps(value)}, which distcap does not "
            "implement. A splice can load it with its own library, through model.splice.loader."
        )
