"""Puts conversations through the tokenizer's chat template, and finds the assistant's turns in the result."""

import functools
import os
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chat.messages import Chat
from distcap.job.keys.data import ChatKeys

PLACEHOLDER = "\ue000\U000f0000"
# Spelt out where strftime would depend on the locale, the platform or the time zone.
_DATE = {"a": "Fri", "A": "Friday", "b": "Jul", "B": "July", "p": "AM", "-d": "26", "-m": "7"}
_DATE |= {"Z": "", "z": ""} | {code: datetime(2024, 7, 26).strftime(f"%{code}") for code in "deFHIjmMSTwyY"}
# A macro hides transformers' function of that name, which tells the real date. Passing a function
# would not do: transformers turns a template's variables into plain data.
_REPLACEMENTS = "".join(f" | replace('%{code}', '{text}')" for code, text in _DATE.items())
_FIXED_DATE = "{%- macro strftime_now(format) -%}{{ format" + _REPLACEMENTS + " }}{%- endmacro %}"


@functools.lru_cache(maxsize=8)
def _with_fixed_date(template: str) -> str:
    # The line break that follows a block is trimmed, so one that starts the template survives.
    return f"{_FIXED_DATE}\n{template}" if "strftime_now" in template else template


class ChatTemplate:
    def __init__(self, tokenizer: Any, keys: ChatKeys) -> None:
        self._tokenizer, self._keys = tokenizer, keys

    def _options(self, chat: Chat) -> dict[str, Any]:
        options = ({"tools": chat.tools} if chat.tools else {}) | self._keys.kwargs
        # A tokenizer may have a second template for conversations with tools.
        template = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        prompt = self._keys.generation_prompt
        prompt = chat.messages[-1]["role"] == "user" if prompt == "auto" else prompt
        return options | {"chat_template": _with_fixed_date(template), "add_generation_prompt": prompt}

    def _apply(self, chat: Chat, **options: Any) -> Any:
        options = self._options(chat) | options
        try:
            return self._tokenizer.apply_chat_template(chat.messages, **options)
        except Exception as error:  # A template may raise anything.
            raise Malformed(f"the chat template refuses it ({str(error)[:200]})") from None

    def render(self, chat: Chat, **options: Any) -> str:
        return str(self._apply(chat, tokenize=False, **options))

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Matches the spelling of any of them."""
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        tokens = sorted(
            filter(str.strip, {*added, *self._tokenizer.all_special_tokens}), key=len, reverse=True
        )
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def has_generation_prompt(self, chat: Chat) -> bool:
        return "add_generation_prompt" in self._options(chat)["chat_template"]

    def names(self, role: str, chat: Chat) -> bool:
        template = self._options(chat)["chat_template"]
        return f"'{role}'" in template or f'"{role}"' in template

    def has_marks(self, chat: Chat) -> bool:
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self._options(chat)["chat_template"]))

    def marked_tokens(self, chat: Chat) -> NDArray[np.bool_]:
        """As transformers finds them, which tokenises the text whole."""
        marked = self._apply(chat, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return np.array(marked["assistant_masks"], bool)

    def assistant_spans(self, chat: Chat, text: str) -> list[tuple[int, int]]:
        """Which characters of the rendered text are the assistant's."""
        if self.has_marks(chat):
            from transformers.utils.chat_template_utils import render_jinja_template

            options = self._tokenizer.special_tokens_map | self._options(chat)
            rendered: Any = render_jinja_template(
                [chat.messages], return_assistant_tokens_mask=True, **options
            )
            return list(rendered[1][0])
        spoken = (i for i, m in enumerate(chat.messages) if m["role"] == "assistant" and m.get("content"))
        spans = (self.words_of(chat, text, index) for index in spoken)
        return [span for span in spans if span and span[0] < span[1]]

    def words_of(self, chat: Chat, text: str, index: int, **options: Any) -> tuple[int, int] | None:
        """Where one message's content lies in the rendered text. None if the template does not show it."""
        message = chat.messages[index]
        if not (content := message.get("content")) and (content is None or "tool_calls" in message):
            return None
        # A template may trim or rewrite a turn's words, so see where the text changes without them.
        is_parts = isinstance(content, list) or (
            message["role"] == "assistant" and not isinstance(content, str)
        )
        stand_in = [{"type": "text", "text": PLACEHOLDER}] if is_parts else PLACEHOLDER
        messages = [*chat.messages[:index], message | {"content": stand_in}, *chat.messages[index + 1 :]]
        before, found, after = self.render(replace(chat, messages=messages), **options).partition(PLACEHOLDER)
        start, end = common_prefix(text, before), len(text) - common_prefix(text[::-1], after[::-1])
        return (start, max(start, end)) if found else None


def common_prefix(text: str, other: str) -> int:
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071
