"""Puts conversations through the tokenizer's chat template, and finds the assistant's turns in the result."""

import json
import os
import re
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.job.data_keys import ChatKeys

Message = dict[str, Any]

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_PLACEHOLDER = "\ue000\U000f0000"
# Spelt out where strftime would depend on the locale, the platform or the time zone.
_DATE = {"a": "Fri", "A": "Friday", "b": "Jul", "B": "July", "p": "AM", "-d": "26", "-m": "7"}
_DATE |= {"Z": "", "z": ""} | {code: datetime(2024, 7, 26).strftime(f"%{code}") for code in "deFHIjmMSTwyY"}
# A macro hides transformers' function of that name, which tells the real date. Passing a function
# would not do: transformers turns a template's variables into plain data.
_REPLACEMENTS = "".join(f" | replace('%{code}', '{text}')" for code, text in _DATE.items())
_FIXED_DATE = "{%- macro strftime_now(format) -%}{{ format" + _REPLACEMENTS + " }}{%- endmacro %}"


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def as_messages(value: Any, keys: ChatKeys) -> list[Message]:
    if isinstance(value, str):  # A CSV's cell.
        try:
            value = json.loads(value) if value.strip() else []
        except (ValueError, RecursionError):
            raise Malformed("the column holds text, not a list of messages") from None
    if isinstance(value, list) and not value:
        return []
    if not is_chat(value):
        raise Malformed(
            "not a list of messages, each with role and content, or from and value (if these are records, "
            "they must stand at the top level of the file)"
        )
    return _with_system([_message(message) for message in value], keys)


def _message(given: Message) -> Message:
    # Parquet gives every message every key.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        speaker = message.pop("from").lower()
        content = message.pop("value", message.get("content"))
        message |= {"role": _ROLES.get(speaker, speaker), "content": content}
    if message.get("content") is None and "tool_calls" not in message:
        raise Malformed(f"a message of the {message['role'][:40]!r} role has no content")
    return message


def chat_from_turns(turns: list[str], keys: ChatKeys) -> list[Message]:
    """The conversation that plain columns stand for: the user's turn, and perhaps the assistant's."""
    pairs = zip(("user", "assistant"), turns, strict=False)
    return _with_system([{"role": role, "content": turn} for role, turn in pairs], keys)


def _with_system(messages: list[Message], keys: ChatKeys) -> list[Message]:
    if keys.system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": keys.system}, *messages]


class ChatTemplate:
    def __init__(self, tokenizer: Any, keys: ChatKeys) -> None:
        self._tokenizer, self._keys = tokenizer, keys
        template = tokenizer.get_chat_template(keys.kwargs.get("chat_template"), keys.kwargs.get("tools"))
        self._has_marks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", template))
        if "strftime_now" in template:
            # The line break that follows a block is trimmed, so one that starts the template survives.
            template = f"{_FIXED_DATE}\n{template}"
        self._options = keys.kwargs | {"chat_template": template}

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        prompt = self._keys.generation_prompt
        prompt = messages[-1]["role"] == "user" if prompt == "auto" else prompt
        try:
            return self._tokenizer.apply_chat_template(
                messages, **(self._options | options | {"add_generation_prompt": prompt})
            )
        except Exception as error:  # A template may raise anything.
            raise Malformed(f"the chat template refuses it ({str(error)[:200]})") from None

    def render(self, messages: list[Message]) -> str:
        return str(self._apply(messages, tokenize=False))

    def assistant_mask(
        self, messages: list[Message], text: str, offsets: list[tuple[int, int]]
    ) -> NDArray[np.bool_]:
        """Which tokens of the rendered text are the assistant's. `offsets` are their characters' bounds."""
        if self._has_marks:
            marked = self._apply(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            return np.array(marked["assistant_masks"], bool)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not (content := message.get("content")):
                continue
            # A template may trim or rewrite a turn's words, so see where the text changes without them.
            stand_in = _PLACEHOLDER if isinstance(content, str) else [{"type": "text", "text": _PLACEHOLDER}]
            other = self.render([*messages[:index], message | {"content": stand_in}, *messages[index + 1 :]])
            before, found, after = other.partition(_PLACEHOLDER)
            start, end = _common_prefix(text, before), len(text) - _common_prefix(text[::-1], after[::-1])
            if found and start < end:
                mask |= (ends > start) & (starts < end)
        return mask


def _common_prefix(text: str, other: str) -> int:
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071
