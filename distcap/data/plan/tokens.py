"""Settles every `auto` of the `tokens` section, and checks the result against the model."""

import logging
from collections import Counter
from typing import Literal

from distcap.data.formats.chunks import bytes_to_text
from distcap.data.formats.reader import Malformed
from distcap.data.plan.conflicts import refuse_given
from distcap.data.stream.chat.messages import Chat
from distcap.data.stream.documents import Document
from distcap.data.stream.tokens.tokenizer import Tokenizer, pin_tokenizer
from distcap.errors import DistcapError, FailureError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import Kind, Source, TokenPlan
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.schema import Job

_DEFAULT_LENGTH = 1024
_ANY_VOCABULARY = 2**24
"""For ids that neither a tokenizer nor the model sets a bound on."""
_log = logging.getLogger(__name__)


def choose_tokenizer(job: Job, model: ModelPlan | None) -> tuple[str, str | None] | None:
    """The tokenizer's pinned name and revision; None where the job names none and its model has none."""
    name = job.tokens.tokenizer
    has_its_own = model is not None and job.model is not None and job.model.loader is None
    if model is not None and has_its_own and name in (None, model.name):
        return model.name, model.revision
    return None if name is None else pin_tokenizer(name, job)


def _load_tokenizer(job: Job, model: ModelPlan | None) -> tuple[Tokenizer, str | None]:
    if (chosen := choose_tokenizer(job, model)) is None:
        raise DistcapError(
            "tokens.tokenizer is missing, and model.loader brings none. Name one, or set data.kind=arrays."
        )
    return Tokenizer(*chosen, job), chosen[1]


def _tokenizer_for_ids(job: Job, model: ModelPlan | None, mode: str) -> tuple[Tokenizer | None, str | None]:
    """The model's, if it has one, since that knows the special tokens. Only adding tokens needs it."""
    keys = job.tokens
    try:
        return _load_tokenizer(job, model)
    except DistcapError as error:
        if isinstance(error, FailureError) or keys.tokenizer is not None:
            raise
        if keys.bos is not False or (mode == "pack" and keys.separator == "auto"):
            wanted = " and tokens.separator to none or to an id" if mode == "pack" else ""
            raise DistcapError(f"{error} Ids need none if you set tokens.bos=false{wanted}.") from None
    if not all(rows.follows_from_length for rows in JobRows.of(job).every):
        _log.warning("with no tokenizer, no id is special, so capture.positions leaves none out.")
    return None, None


def plan_tokens(job: Job, model: ModelPlan | None, kind: Kind) -> tuple[Tokenizer | None, TokenPlan]:
    keys, rows = job.tokens, JobRows.of(job)
    room = model.context - job.new_tokens if model and model.context else _DEFAULT_LENGTH
    length = keys.length or min(_DEFAULT_LENGTH, max(room, 1))
    whole_length = with_responses(length, job, model)
    stands_alone = kind == "chat" or rows.stands_alone or (model is not None and model.bidirectional)
    mode = keys.mode or ("truncate" if stands_alone or rows.generates else "pack")
    tokenizer, revision = (
        _tokenizer_for_ids(job, model, mode) if kind == "ids" else _load_tokenizer(job, model)
    )
    vocab_size = tokenizer.vocab_size if tokenizer else (model and model.vocab_size) or _ANY_VOCABULARY
    _refuse_keys_of_other_modes(job, mode)
    if tokenizer and kind == "chat":
        _check_chat(job, tokenizer)
    if tokenizer and not tokenizer.has_offsets and (asking := next(iter(rows.marks.values()), None)):
        raise DistcapError(
            f"capture.positions={asking.positions} needs the place of each token in the text, which "
            f"{tokenizer.name} does not give. Use a tokenizer that has a tokenizer.json."
        )
    if tokenizer is None and job.generation is not None and job.generation.stop:
        raise DistcapError("strings need a tokenizer", key="generation.stop", remedy="Set tokens.tokenizer.")
    if tokenizer and kind == "bytes":
        _check_lossless(job, tokenizer)
    prefix, suffix = _prefix_and_suffix(job, kind, mode, tokenizer) if tokenizer else ([], [])
    if length <= len(prefix) + len(suffix):
        raise DistcapError(f"tokens.length: {length} leaves no room beside the special tokens. Raise it.")
    if keys.min_length > length:
        raise DistcapError(
            f"tokens.min_length: {keys.min_length} is above tokens.length ({length}). Lower it."
        )
    needs_its_end = rows.generates or rows.moved_by("keep_start")
    safe: Literal["error", "keep_start"] = "error" if needs_its_end else "keep_start"
    if mode == "truncate" and (moved := rows.moved_by(keys.overflow)):
        _log.warning(
            "tokens.overflow=%s moves positions=%s onto other tokens in each document that it cuts. "
            "The manifest counts those as truncated; drop or error would avoid it.",
            *(keys.overflow, moved),
        )
    plan = TokenPlan(
        tokenizer=tokenizer.name if tokenizer else "",
        revision=revision,
        vocabulary=tokenizer.vocabulary if tokenizer else "",
        vocab_size=vocab_size,
        special_ids=tokenizer.special_ids() if tokenizer else [],
        length=whole_length,
        mode=mode,
        overflow=safe if keys.overflow == "auto" else keys.overflow,
        prefix=prefix,
        suffix=suffix,
        separator=_separator(job, kind, tokenizer, vocab_size) if mode == "pack" else None,
        reading=2,
    )
    return tokenizer, fit_to_model(plan, model)


def with_responses(length: int, job: Job, model: ModelPlan | None) -> int:
    """The longest that a stored sequence can be."""
    if job.new_tokens and model and model.context and length + job.new_tokens > model.context:
        raise DistcapError(
            f"tokens.length={length:,} and generation.max_new_tokens={job.new_tokens:,} are more than the "
            f"context of {model.name} ({model.context:,}). Lower one of them."
        )
    return length + job.new_tokens


def warn_of_padding(docs: list[Document], tokenizer: Tokenizer | None) -> None:
    """Of rows of ids that start or end in a run of what is used to pad, after any mask was applied."""
    # Arrays are padded with 0 by default, which may also be an ordinary token, so it takes more rows.
    shares = {0: 0.25}
    if tokenizer is not None:
        shares |= dict.fromkeys((tokenizer.loaded.pad_token_id, tokenizer.loaded.eos_token_id), 0.01)
    rows = (doc.content for doc in docs if len(doc.content) > 2)
    runs = Counter(pad for ids in rows for pad in {int(ids[at]) for at in (0, -2) if ids[at] == ids[at + 1]})
    for pad, share in shares.items():
        if runs[pad] > share * len(docs):
            _log.warning(
                "%d of %d sampled rows of ids start or end in a run of the id %d, which looks like padding, "
                "and is run like any other id. To leave it out, add an attention_mask column or strip it.",
                *(runs[pad], len(docs), pad),
            )


def suited_to(source: Source, job: Job) -> Job:
    """A flat file of ids is read a sequence at a time. Packing would join places that lie far apart."""
    if all(file.layout != "flat" for file in source.files):
        return job
    if job.generation is not None:
        raise DistcapError("a flat file of token ids has no documents to answer.", key="generation")
    if job.tokens.mode == "pack":
        raise DistcapError(
            "a flat file of token ids has no documents to pack", key="tokens.mode", remedy="Remove it."
        )
    tokens = job.tokens.model_copy(update={"mode": job.tokens.mode or "chunk"})
    return job.model_copy(update={"tokens": tokens})


def fit_to_model(plan: TokenPlan, model: ModelPlan | None) -> TokenPlan:
    """The plan with only the ids that the model takes; it is refused if it needs others."""
    if model is None:
        return plan
    if model.context and plan.length > model.context:
        raise DistcapError(
            f"tokens.length: {plan.length:,} is above the context of {model.name} ({model.context:,}). "
            "Lower it."
        )
    if model.bidirectional and plan.mode == "pack":
        _log.warning(
            "%s is not causal, so packed documents see each other, and they lack its closing token. "
            "Sequences made with tokens.mode=truncate or chunk are what it was trained on.",
            model.name,
        )
    size = min(plan.vocab_size, model.vocab_size or plan.vocab_size)
    # Some tokenizers list special tokens that their own model lacks, as Gemma 3's does for images.
    special_ids = [index for index in plan.special_ids if index < size]
    spare = len(plan.special_ids) - len(special_ids)
    is_larger = bool(plan.tokenizer) and plan.vocab_size - spare > size
    if is_larger or max(*plan.prefix, *plan.suffix, plan.separator or 0, 0) >= size:
        raise DistcapError(
            f"tokens.tokenizer: {plan.tokenizer} has {plan.vocab_size:,} tokens, and {model.name} takes "
            f"only {size:,}. Use the model's own tokenizer."
        )
    return plan.model_copy(update={"vocab_size": size, "special_ids": special_ids})


def _refuse_keys_of_other_modes(job: Job, mode: str) -> None:
    if job.data.mix and job.tokens.mode is None:
        return  # Each part has its own mode, and takes the keys of that.
    reason = f"tokens.mode is {mode}"
    if mode != "truncate":
        refuse_given(job.tokens, "tokens", ["overflow"], f"{reason}, which cuts nothing off")
    if mode == "pack":
        refuse_given(job.tokens, "tokens", ["min_length"], f"{reason}, which fills every sequence")
    elif job.tokens.separator != "none":
        refuse_given(job.tokens, "tokens", ["separator"], f"{reason}, which puts one document in a sequence")


def _check_chat(job: Job, tokenizer: Tokenizer) -> None:
    if not tokenizer.loaded.chat_template and "chat_template" not in job.tokens.chat.kwargs:
        raise DistcapError(
            f"the source holds conversations, and {tokenizer.name} has no chat template. Use a chat model or "
            "its tokenizer, or give a template in tokens.chat.kwargs.chat_template."
        )


def _check_lossless(job: Job, tokenizer: Tokenizer) -> None:
    keys = job.data.bytes
    text = bytes_to_text(bytes(range(255, -1, -1)) + b"  ", keys, keys.group or 4)
    if tokenizer.decode(tokenizer.encode([text])[0]) != text:
        raise DistcapError(
            f"data.bytes.codec: {tokenizer.name} does not give {keys.codec} text back as it was, so the "
            "tokens would not hold the bytes. Use another codec or separator, or a byte-level tokenizer."
        )


def _bos(tokenizer: Tokenizer, key: str, remedy: str) -> int:
    if tokenizer.bos is None:
        raise DistcapError(f"tokens.{key}: {tokenizer.name} has no BOS, EOS or CLS token. Set {remedy}.")
    return tokenizer.bos


def _prefix_and_suffix(job: Job, kind: Kind, mode: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens before and after a sequence's own."""
    wanted = job.tokens.bos
    if wanted is False:
        return [], []
    if mode == "pack":
        return [_bos(tokenizer, "bos", "tokens.bos=false")], []
    prefix, suffix = tokenizer.own_specials()
    if kind == "chat":
        # The template decides. Where it starts with BOS, so do a chat's later chunks and its kept end.
        prefix, suffix = prefix if _template_start(tokenizer)[: len(prefix)] == prefix else [], []
    if wanted is True and prefix[:1] != [bos := _bos(tokenizer, "bos", "tokens.bos=auto")]:
        prefix = [bos, *prefix]
    return prefix, suffix


def _template_start(tokenizer: Tokenizer) -> list[int]:
    try:
        text = tokenizer.chats.template.render(Chat([{"role": "user", "content": "a"}]))
    except Malformed:
        return []
    return tokenizer.encode([text])[0]


def _separator(job: Job, kind: Kind, tokenizer: Tokenizer | None, vocab_size: int) -> int | None:
    separator = job.tokens.separator
    if separator == "none" or (separator == "auto" and kind == "bytes"):
        return None
    if separator == "auto":
        assert tokenizer is not None
        return _bos(tokenizer, "separator", "tokens.separator to none or to a token id")
    if separator >= vocab_size:
        raise DistcapError(
            f"tokens.separator: {separator} is outside the vocabulary (0 to {vocab_size - 1}). "
            "Give a token id, auto or none."
        )
    return separator
