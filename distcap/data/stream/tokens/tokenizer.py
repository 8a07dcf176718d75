"""Loads and pins a tokenizer, and calls it on batches of text by the fastest route that it has."""

import json
import os
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from distcap.data.stream.chat.fitting import ChatFitter
from distcap.data.stream.chat.template import ChatTemplate
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import vocabulary_digest
from distcap.job.schema import Job, lent_to
from distcap.storage.hub_cache import commit_of, may_be_a_path
from distcap.storage.retry import describe, retrying

_vocabularies: WeakKeyDictionary[Any, tuple[object, str, int]] = WeakKeyDictionary()


class Tokenizer:
    def __init__(self, name: str, revision: str | None, job: Job) -> None:
        self.name = name
        self.loaded = load_tokenizer(name, revision, job)
        chat = job.tokens.chat
        if job.generation is not None and chat.generation_prompt == "auto":
            chat = chat.model_copy(update={"generation_prompt": True})  # After a tool's result too.
        self.chats = ChatFitter(ChatTemplate(self.loaded, chat))
        self._backend = getattr(self.loaded, "backend_tokenizer", None)
        self.vocabulary, self.vocab_size = _digest_and_size(self.loaded)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = self.loaded.split_special_tokens
        if job.data.kind == "bytes":
            self._take_text_literally()

    @property
    def has_offsets(self) -> bool:
        return self._backend is not None

    @property
    def bos(self) -> int | None:
        ids = (self.loaded.bos_token_id, self.loaded.eos_token_id, self.loaded.cls_token_id)
        return next((int(index) for index in ids if index is not None), None)

    def special_ids(self) -> list[int]:
        """The unknown token stands for words, so it counts as content unless it has another role too."""
        loaded = self.loaded
        ids = set(loaded.all_special_ids) | {
            i for i, token in loaded.added_tokens_decoder.items() if token.special
        }
        roles = {getattr(loaded, f"{role}_token_id") for role in ("bos", "eos", "cls", "sep")}
        return sorted(ids - ({loaded.unk_token_id} - roles))

    def own_specials(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        bare, full = (self.loaded("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        start = next(at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare)
        return full[:start], full[start + len(bare) :]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            return list(self.loaded(list(texts), add_special_tokens=False, verbose=False)["input_ids"])
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Any]:
        assert self._backend is not None
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    def _take_text_literally(self) -> None:
        """For bytes spelt as text: put no space before it, and see no special token in it."""
        if self._backend is None:
            self.loaded.split_special_tokens = True
            return
        described = json.loads(self._backend.to_str())
        for part in ("normalizer", "pre_tokenizer", "decoder"):
            described[part] = _without_leading_space(described[part])
        self._backend = self._backend.from_str(json.dumps(described))
        self._backend.encode_special_tokens = True

    def decode(self, ids: list[int]) -> str:
        return str((self._backend or self.loaded).decode(ids, skip_special_tokens=False))


def _digest_and_size(loaded: Any) -> tuple[str, int]:
    """Remembered, since it takes longer than a call of `distcap.capture` on a few texts."""
    added = loaded.vocab_size, loaded.get_added_vocab()
    if _vocabularies.get(loaded, [None])[0] != added:
        vocabulary = loaded.get_vocab()
        _vocabularies[loaded] = added, vocabulary_digest(vocabulary), max(vocabulary.values()) + 1
    return _vocabularies[loaded][1:]


def _without_leading_space(step: Any) -> Any:
    if isinstance(step, list):
        return [kept for part in step if (kept := _without_leading_space(part)) is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") in ("Prepend", "Strip"):
        return None
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_leading_space(value)) for key, value in step.items()}


def pin_tokenizer(name: str, job: Job) -> tuple[str, str | None]:
    """A folder as an absolute path, or a Hub id with its current commit."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return os.path.abspath(folder), None
    if lent_to(job).tokenizer is not None:
        return name, None
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise DistcapError(f"tokens.tokenizer: {name} is not a folder. Check the path.")
    from transformers.utils.hub import cached_file

    for file in ("tokenizer_config.json", "config.json"):
        path = _from_the_hub(
            name, job, lambda file=file: cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        )
        if commit := commit_of(path or ""):
            return name, commit
    return name, None


def _from_the_hub(name: str, job: Job, request: Any) -> Any:
    try:
        return retrying(f"fetching the tokenizer of {name}", request, job.run.retry_seconds)
    except DistcapError:
        raise
    except Exception as error:  # The library raises many kinds for a folder that is not a tokenizer.
        if "/" in name and may_be_a_path(name) and not os.path.isdir(name):
            problem = f"there is no folder {os.path.abspath(name)}"
            raise DistcapError(problem, key="tokens.tokenizer", remedy="Check the path.") from None
        gated = " For a gated one, accept its terms on the Hub and run `hf auth login`."
        raise DistcapError(
            f"tokens.tokenizer: cannot load a tokenizer from {name} ({describe(error)}). Name a Hub id or "
            f"a folder that holds one.{'' if may_be_a_path(name) else gated}"
        ) from None


def load_tokenizer(name: str, revision: str | None, job: Job) -> Any:
    if (lent := lent_to(job).tokenizer) is not None:
        return lent
    from transformers import AutoTokenizer

    trusted = job.model is not None and job.model.trust_remote_code
    loaded = _from_the_hub(
        name, job, lambda: AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusted)
    )
    # Given only a model's config, transformers builds a tokenizer that knows nothing but its special tokens.
    if len(loaded) <= len(set(loaded.all_special_ids)) + 1:
        raise DistcapError(
            f"tokens.tokenizer: {name} holds no tokenizer. Name a Hub id or a folder that does."
        )
    return loaded
