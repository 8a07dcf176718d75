"""Reads a record's conversation, whichever of the usual ways it is written in."""

import json
from dataclasses import dataclass
from typing import Any

from distcap.data.formats.reader import Malformed
from distcap.data.stream.cells.saved_lists import parsed
from distcap.job.keys.data import ChatKeys

Message = dict[str, Any]

_MEDIA_KEYS = (
    *("image", "images", "image_url", "input_image"),
    *("audio", "audios", "audio_url", "input_audio", "video", "videos", "video_url"),
)
_SPEAKERS = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_SYNONYMS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "function_call", "tool_call"),
    "tool": ("function", "function_response", "tool_response", "tool_result", "observation", "ipython"),
}
_ROLES = {synonym: role for role, synonyms in _SYNONYMS.items() for synonym in (role, *synonyms)}


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    is_verbatim: bool = False
    """It goes to the template as it stands, and the result is not checked: `TokenPlan.reading` 1."""


def usual_role(role: str) -> str:
    return _ROLES.get(role.strip().lower().replace("-", "_"), role)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def as_messages(value: Any, keys: ChatKeys, *, verbatim: bool) -> list[Message]:
    if isinstance(value, str):
        if not value.strip():
            return []
        value = _from_json(value) if verbatim else parsed(value)
    if isinstance(value, str):
        raise Malformed("the column holds text, not a list of messages")
    if isinstance(value, list) and not value:
        return []
    if not is_chat(value):
        raise Malformed(
            "not a list of messages, each with role and content, or from and value (if these are records, "
            "they must stand at the top level of the file)"
        )
    messages = [_message(message) for message in value]
    if verbatim:
        return messages if messages[0]["role"] == "system" else _with_system(messages, keys)
    messages = list(map(_with_calls, messages))
    for message in messages:
        _refuse_media(message)
    return messages if usual_role(messages[0]["role"]) == "system" else _with_system(messages, keys)


def _refuse_media(message: Message) -> None:
    """A template would put a placeholder in its place, or leave it out, and the rows would be of neither."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    for part in (part for part in (message, *parts) if isinstance(part, dict)):
        if key := next((key for key in _MEDIA_KEYS if part.get("type") == key or part.get(key)), None):
            raise with_media(f"a part of the type {key!r}")


def with_media(what: str) -> Malformed:
    return Malformed(f"the conversation has {what}, and conversations with images or sound are not supported")


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _message(given: Message) -> Message:
    # Parquet gives every message every key.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        speaker = message.pop("from").lower()
        content = message.pop("value", message.get("content"))
        message |= {"role": _SPEAKERS.get(speaker, speaker), "content": content}
    if not isinstance(message["role"], str):
        raise Malformed("a message's role is not text")
    if message.get("content") is None and "tool_calls" not in message:
        raise Malformed(f"a message of the {message['role'][:40]!r} role has no content")
    return message


def _with_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    rest = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if (calls := objects_in(message["tool_calls"])) is None:
        raise Malformed("a message's tool_calls is not a list of objects")
    # Some templates take a message that has the key at all for a call, and leave its words out.
    return rest | {"tool_calls": calls} if calls else {"content": ""} | rest


def objects_in(value: Any) -> list[dict[str, Any]] | None:
    """Tools or calls, of which the list or each item may be saved as text. None for anything else."""
    value = parsed(value)
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    items = [parsed(item) for item in (value if isinstance(value, list) else [value])]
    return items if all(isinstance(item, dict) for item in items) else None


def chat_from_turns(turns: list[str], keys: ChatKeys) -> list[Message]:
    """The conversation that plain columns stand for: the user's turn, and perhaps the assistant's."""
    pairs = zip(("user", "assistant"), turns, strict=False)
    return _with_system([{"role": role, "content": turn} for role, turn in pairs], keys)


def _with_system(messages: list[Message], keys: ChatKeys) -> list[Message]:
    return messages if keys.system is None else [{"role": "system", "content": keys.system}, *messages]
