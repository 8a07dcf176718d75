"""Gives a conversation the form that its template expects, and notices words that the template leaves out."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distcap.data.formats.columns import as_json
from distcap.data.formats.reader import Malformed, warn_once
from distcap.data.stream.cells.saved_lists import parsed
from distcap.data.stream.chat.messages import Chat, Message, usual_role
from distcap.data.stream.chat.template import ChatTemplate

_MARK = "7051983"  # Digits, which no template escapes or changes the case of.
_PROBES: dict[str, Any] = {"text": _MARK, "parts": [{"type": "text", "text": _MARK}], "data": {"key": _MARK}}
_TEXT_PARTS = ("text", "input_text", "output_text")
_SPEAKING_ROLES = ("system", "user", "assistant")
_END_OF_REASONING = re.compile(r"</[\w:]*think\w*>|\[/THINK\]|<channel\|>")
_PUNCTUATION = dict.fromkeys(code for code in range(128) if not chr(code).isalnum())


class ChatFitter:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._probed: dict[tuple[str, str], str | None] = {}
        self._warned: set[str] = set()

    def fit(self, chat: Chat, origin: str) -> tuple[Chat, str]:
        """The conversation as the template was given it, and its text."""
        if chat.is_verbatim:
            return chat, self.template.render(chat)
        chat, text = self._rendered(replace(chat, messages=[self._fitted(m, chat) for m in chat.messages]))
        self._refuse_lost_turns(chat)
        for lost in _left_out(chat, text):
            if lost not in self._warned:
                self._warned.add(lost)
                warn_once(
                    f"{origin}: the chat template leaves out {lost}, here and perhaps in other "
                    "conversations. If the model should see them, give another template in "
                    "tokens.chat.kwargs.chat_template."
                )
        return chat, text

    def _fitted(self, message: Message, chat: Chat) -> Message:
        role = message["role"]
        if (usual := usual_role(role)) != role:
            # A template that names both may only print the synonym, as Gemma's does `model`.
            prefers_usual = usual in ("user", "assistant") and self.template.names(usual, chat)
            role = usual if prefers_usual or not self.template.names(role, chat) else role
        if "content" not in message:
            return message | {"role": role}
        return message | {"role": role, "content": self._content(role, message["content"])}

    def _content(self, role: str, content: Any) -> Any:
        parts = _parts(content, role)
        if parts is None and not isinstance(content, str):
            shown = self._probe(role, "data")
            if isinstance(content, dict | list) and (shown is None or f'"{_MARK}"' in shown):
                return content  # The template writes it as JSON itself.
            content = json.dumps(as_json(content), ensure_ascii=False)
        if self._needs_parts(role):
            return [{"type": "text", "text": content}] if parts is None else parts
        if parts is None:
            return content
        if self._shows(role, "parts") and self._probe(role, "parts") == self._probe(role, "text"):
            return parts
        if other := next((part for part in parts if part["type"] != "text"), None):
            raise Malformed(
                f"a message has a part of the type {str(other['type'])[:40]!r}, and the chat template takes "
                "only text"
            )
        return "".join(part["text"] for part in parts)

    def _needs_parts(self, role: str) -> bool:
        return not self._shows(role, "text") and self._shows(role, "parts")

    def _shows(self, role: str, form: str) -> bool:
        """The words themselves, and not the spelling of a part around them."""
        return re.search(rf"""(?<!text['"]: ['"]){_MARK}""", self._probe(role, form) or "") is not None

    def _probe(self, role: str, form: str) -> str | None:
        """The text of a short conversation with a turn of this role and form. None if it is refused."""
        if (role, form) not in self._probed:
            words = "a" if role == "user" else self._content("user", "a")
            question, turn = {"role": "user", "content": words}, {"role": role, "content": _PROBES[form]}
            messages = {"user": [turn], "system": [turn, question]}.get(role, [question, turn])
            self._probed[role, form] = None
            with contextlib.suppress(Malformed):
                self._probed[role, form] = self.template.render(Chat(messages))
        return self._probed[role, form]

    def _rendered(self, chat: Chat) -> tuple[Chat, str]:
        """A call's arguments may be JSON text, which a template that wants objects refuses, or quotes."""
        arguments = [call.get("arguments") for message in chat.messages for call in _calls(message)]
        quoted = [json.dumps(given, ensure_ascii=False) for given in arguments if isinstance(given, str)]
        if quoted:
            with contextlib.suppress(Malformed):
                text = self.template.render(chat)
                if all(given in text for given in arguments if isinstance(given, str)) and not any(
                    given in text for given in quoted
                ):
                    return chat, text
            chat = replace(chat, messages=list(map(_with_parsed_arguments, chat.messages)))
        return chat, self.template.render(chat)

    def _refuse_lost_turns(self, chat: Chat) -> None:
        """Marks stand in for the words, which may well occur elsewhere in the conversation."""
        messages, marks = list(chat.messages), {}
        for index, message in enumerate(messages):
            if message["role"] not in _SPEAKING_ROLES and (content := message.get("content")):
                marks[mark := f"{_MARK}{index}{_MARK}"] = message["role"]
                stand_in = [{"type": "text", "text": mark}] if isinstance(content, list) else mark
                messages[index] = message | {"content": stand_in}
        if not marks:
            return
        try:
            text = self.template.render(replace(chat, messages=messages))
        except Malformed:  # It looks into the words, so it knows the role.
            return
        for mark, role in marks.items():
            if mark not in text:
                raise Malformed(f"the chat template leaves out its turn of the role {role[:40]!r}")


def _parts(content: Any, role: str) -> list[dict[str, Any]] | None:
    """None where the content is no list of parts: plain text, or a tool's data."""
    if isinstance(content, dict) and role in _SPEAKING_ROLES and content.get("type") in _TEXT_PARTS:
        content = [content]
    if not isinstance(content, list):
        return None
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    if not all(isinstance(part, dict) and (part.get("type") or "text" in part) for part in parts):
        return None
    parts = [{key: value for key, value in part.items() if value is not None} for part in parts]
    parts = [part | {"type": "text"} if part.get("type", "text") in _TEXT_PARTS else part for part in parts]
    if role not in _SPEAKING_ROLES and (parts != content or not parts):
        return None
    if any(part["type"] == "text" and not isinstance(part.get("text"), str) for part in parts):
        raise Malformed("a message has a part of the type 'text' that holds no text")
    return parts if role in _SPEAKING_ROLES or all(part["type"] == "text" for part in parts) else None


def _function(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _calls(message: Message) -> list[dict[str, Any]]:
    return list(map(_function, message.get("tool_calls", ())))


def _with_parsed_arguments(message: Message) -> Message:
    def with_object(call: dict[str, Any]) -> dict[str, Any]:
        if (function := _function(call)) is not call:
            return call | {"function": with_object(function)}
        return call | {"arguments": parsed(call["arguments"])} if "arguments" in call else call

    calls = list(map(with_object, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def _left_out(chat: Chat, text: str) -> Iterator[str]:
    """A phrase for each thing that the conversation says and the text does not."""
    letters = None
    for what, words in _words(chat):
        if words.strip() in text:
            continue
        # A template may escape the words as JSON, or change their case or spacing.
        letters = _letters(text) if letters is None else letters
        spellings = (words, json.dumps(words, ensure_ascii=False), json.dumps(words))
        if not any(_letters(spelling) in letters for spelling in spellings):
            yield what


def _words(chat: Chat) -> Iterator[tuple[str, str]]:
    for tool in chat.tools or ():
        yield "the tools of the 'tools' column", str(_function(tool).get("name", ""))
    for message in chat.messages:
        role, content = message["role"], message.get("content")
        for part in content if isinstance(content, list) else [{"text": content}]:
            if isinstance(part, dict) and isinstance(words := part.get("text"), str):
                # Templates strip earlier reasoning on purpose.
                words = _END_OF_REASONING.split(words)[-1] if role == "assistant" else words
                yield f"words of the role {role[:40]!r}", words
        for call in _calls(message):
            yield "tool calls, or their names", str(call.get("name", ""))
        if isinstance(older := parsed(message.get("function_call")), dict):
            yield "calls under the key 'function_call'", str(older.get("name", ""))


def _letters(text: str) -> str:
    return text.translate(_PUNCTUATION).casefold()
