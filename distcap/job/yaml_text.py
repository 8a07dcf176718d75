"""Reads YAML without retyping it: `no`, `007` and `2020-01-01` stay text until a key gives them a type."""

import re
from pathlib import Path
from typing import Any

import yaml

from distcap.encoding import detect_encoding
from distcap.errors import DistcapError

_MAX_BYTES = 8_000_000
_MAX_DEPTH = 20
_MAX_VALUES = 200_000
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "false": False}

# By what the text holds. The first two come with text that was copied from a web page.
_ADVICE = {
    "\xa0": "Replace its non-breaking spaces with plain ones.",
    "```": "Remove the ``` lines around it.",
    "": "Indent with spaces, and quote a value that holds ': ' or starts with one of * & ! % @.",
}


class Unquoted(str):
    """A scalar that was written without quotes, and so may be meant as a number or a boolean."""


def typed(value: Any) -> Any:
    """Give unquoted scalars their usual types, for keys whose values are passed on to other libraries."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,18})", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d{1,2})?", value):
        return float(value)
    return _BOOLEANS.get(value.lower(), str(value))


def scalar(text: str) -> Unquoted | None:
    return None if text in _NULLS else Unquoted(text)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise DistcapError(f"{path}: cannot read the job file ({error.strerror}). Check the path.") from error
    if len(raw) > _MAX_BYTES:
        raise DistcapError(f"{path} is too large to be a job file. Name data files in data.source instead.")
    try:
        text = raw.decode(detect_encoding(raw) or "cp1252")
    except UnicodeError:
        raise DistcapError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
    return parse_yaml(text.rstrip("\x1a"), str(path))  # DOS editors end a file with Ctrl-Z.


def parse_yaml(text: str, where: str) -> Any:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML stumbles over a tab at the end of a line, which YAML allows and editors do not show.
        if (trimmed := "\n".join(line.rstrip(" \t\r") for line in text.split("\n"))) != text:
            return parse_yaml(trimmed, where)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = next(advice for sign, advice in _ADVICE.items() if sign in text)
        raise DistcapError(f"{where}, line {line}: not valid YAML ({error.problem}). {advice}") from None
    except yaml.YAMLError as error:
        raise DistcapError(f"{where}: not valid YAML ({str(error).splitlines()[0]}). Mend it.") from None
    except RecursionError:
        raise DistcapError(f"{where}: values are nested too deeply for a job file.") from None
    return None if root is None else _Values(where).of(root, depth=0)


class _Values:
    """Turns nodes into plain values, within bounds: aliases let a tiny file stand for a huge tree."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._count = 0

    def of(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > _MAX_DEPTH or self._count > _MAX_VALUES:
            raise self._refusal(node, "values are nested too deeply, or are too many, for a job file.")
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "a key must be plain text. Quote a value that holds braces.")
            if key.value in mapping:
                raise self._refusal(key, f"{key.value!r} is given twice. Keep one.")
            mapping[key.value] = self.of(value, depth + 1)
        merged = mapping.pop("<<", {})
        if not isinstance(merged, dict):
            raise self._refusal(node, "'<<' takes one mapping.")
        return merged | mapping

    def _refusal(self, node: yaml.Node, problem: str) -> DistcapError:
        return DistcapError(f"{self._where}, line {node.start_mark.line + 1}: {problem}")
