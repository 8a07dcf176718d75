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
from distcap.job.data_keys import ChatKeys

_PLACEHOLDER = "\ue000\U000f0000"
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

    def render(self, chat: Chat) -> str:
        return str(self._apply(chat, tokenize=False))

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
        spans = []
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not (content := message.get("content")):
                continue
            # A template may trim or rewrite a turn's words, so see where the text changes without them.
            stand_in = _PLACEHOLDER if isinstance(content, str) else [{"type": "text", "text": _PLACEHOLDER}]
            messages = [*chat.messages[:index], message | {"content": stand_in}, *chat.messages[index + 1 :]]
            before, found, after = self.render(replace(chat, messages=messages)).partition(_PLACEHOLDER)
            start, end = _common_prefix(text, before), len(text) - _common_prefix(text[::-1], after[::-1])
            if found and start < end:
                spans.append((start, end))
        return spans


def _common_prefix(text: str, other: str) -> int:
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071
