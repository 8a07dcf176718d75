"""Finds a conversation's turns in its rendered text, by rendering it again with parts changed or left out.

Generation marks are not consulted: some enclose the header, and some leave out the token that ends the turn.
"""

import contextlib
import re
from dataclasses import replace
from functools import cached_property

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chat.messages import Chat, Message, usual_role
from distcap.data.stream.chat.template import PLACEHOLDER, ChatTemplate, common_prefix

Chars = tuple[int, int]

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")


class Turns:
    def __init__(self, template: ChatTemplate, chat: Chat, text: str) -> None:
        self._template, self._chat, self._text = template, chat, text
        self._roles = [usual_role(message["role"]) for message in chat.messages]

    @cached_property
    def _words(self) -> list[Chars | None]:
        return [self._template.words_of(self._chat, self._text, index) for index in range(len(self._roles))]

    def words(self, role: str | None = None) -> list[Chars]:
        """Of each message that the template shows, without its header or the token that ends it."""
        found = zip(self._words, self._roles, strict=True)
        return [words for words, own in found if words and words[0] < words[1] and role in (None, own)]

    def in_last_question(self, start: int, end: int) -> Chars:
        """From offsets into the user's last message to offsets into the text."""
        index = max((index for index, role in enumerate(self._roles) if role == "user"), default=None)
        if index is None or (words := self._words[index]) is None:
            raise Malformed("a span counts in the user's last message, and it has none")
        content = self._chat.messages[index]["content"]
        given = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if end > len(given):
            raise Malformed(f"its span ends at {end:,}, and the user's message has {len(given):,} characters")
        # A template may trim the words. Any other change would move the offsets.
        if (found := self._text.find(given.strip(), *words)) < 0:
            raise Malformed("the chat template rewrites the user's words, so a span cannot be placed in them")
        shift = found - (len(given) - len(given.lstrip()))
        return max(start + shift, words[0]), min(end + shift, words[1])

    def responses(self) -> list[Chars]:
        """What the model would have had to write for each of the assistant's turns."""
        spans: list[Chars] = []
        for index, role in enumerate(self._roles):
            if role == "assistant":
                start = max(self._start(index), spans[-1][1] if spans else 0)
                spans.append((start, self._end(index, start)))
        return [(start, end) for start, end in spans if start < end]

    def _with(self, *messages: Message) -> Chat:
        return replace(self._chat, messages=list(messages))

    def _plain(self, role: str, words: str) -> Message:
        """In the form of the conversation's own messages, which is the one that the template takes."""
        has_parts = any(
            isinstance(m.get("content"), list) for m in self._chat.messages if m["role"] == "user"
        )
        return {"role": role, "content": [{"type": "text", "text": words}] if has_parts else words}

    def _start(self, index: int) -> int:
        words = self._words[index]
        with contextlib.suppress(Malformed):  # Not every template renders every part of a conversation.
            if index and (start := self._after_prompt(index)) is not None:
                return start
        if words is None:
            raise Malformed(f"the chat template does not show where its message {index} starts")
        return words[0]

    def _after_prompt(self, index: int) -> int | None:
        template, text, before = self._template, self._text, self._chat.messages[:index]
        options = {"add_generation_prompt": template.has_generation_prompt(self._chat)}
        answer = [] if options["add_generation_prompt"] else [self._plain("assistant", PLACEHOLDER)]
        earlier = self._with(*before, *answer)
        prompt = whole = template.render(earlier, **options)
        if answer:
            prompt = whole.partition(PLACEHOLDER)[0].rstrip(" ")
        if text.startswith(prompt):
            return len(prompt)
        # Earlier turns look different once more follow, so the two are lined up at the message before.
        ours, theirs = self._words[index - 1], template.words_of(earlier, whole, index - 1, **options)
        here, there = (ours[1], theirs[1]) if ours and theirs else (0, 0)
        header = prompt[there:]
        shared = header[: common_prefix(text[here : here + len(header)], header)]
        # A prompt that opens with `<think>` shares a bracket with a turn that opens with `<tool_call>`.
        start = here + len(shared if shared == header else _OPEN_TAG.sub("", shared))
        last_words = max((words[1] for words in self._words[:index] if words), default=0)
        return start if start >= last_words else None

    def _end(self, index: int, start: int) -> int:
        text, words = self._text, self._words[index]
        after = max(start, words[1]) if words else start
        limit = next((later[0] for later in self._words[index + 1 :] if later), len(text))
        has_calls = self._chat.messages[index].get("tool_calls")
        for enders in (self._call_enders(index) if has_calls else [], self._enders):
            if ends := [at + len(ender) for ender in enders if (at := text.find(ender, after, limit)) >= 0]:
                after = min(ends)
                break
        # Where nothing ends a turn but the next one's header, the model writes that: a tool's, after a call.
        ends_at_header = has_calls and self._enders and not self._tails[0].strip()
        header = self._template.special_tokens.match(text, after) if ends_at_header else None
        return header.end() if header else after

    @cached_property
    def _tails(self) -> list[str]:
        """What follows the words of a plain turn: at the conversation's end, and before another."""
        question, answer = self._plain("user", "a"), self._plain("assistant", PLACEHOLDER)
        tails = []
        for messages in ([question, answer], [question, answer, question]):
            rendered = self._template.render(self._with(*messages), add_generation_prompt=False)
            tails.append(rendered.partition(PLACEHOLDER)[2])
        return tails

    @cached_property
    def _enders(self) -> list[str]:
        last, inner = self._tails
        special = self._template.special_tokens
        final, other = special.search(last), special.match(inner.lstrip())
        if final is None and last.strip():
            return [last.strip()]
        return [found[0] for found in (final, other) if found]

    def _call_enders(self, index: int) -> list[str]:
        """A turn with calls may have an end of its own, which shows where it is the conversation's last."""
        template, last = self._template, self._tails[0]
        chat = self._with(*self._chat.messages[: index + 1])
        alone = template.render(chat, add_generation_prompt=False)
        if ender := template.special_tokens.search(last):
            alone = alone.removesuffix(last[ender.end() :]).rstrip()
            closing = template.special_tokens.findall(alone[-200:])
            return [ending for ending in closing[-1:] if alone.endswith(ending)]
        # With no token to end it, the turn ends where its own text does.
        if words := template.words_of(chat, alone, index, add_generation_prompt=False):
            start = words[1]
        else:
            start = Turns(template, chat, alone)._start(index)
        return list(filter(None, [alone[start:].rstrip()]))
