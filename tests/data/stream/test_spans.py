"""`match` and `span`. Each token's place is worked out from its own bytes, and not from offsets."""

import itertools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from distcap.data.stream.tokens import long_texts, tokenising

PIECES = [
    "the",
    " cat",
    " café",
    "é",
    "e\u0301",
    " naïve",
    "ß",
    "猫",
    " 日本",
    "🙂",
    "👩‍👩‍👧",
    " ",
    "\n",
    "7",
    "user",
    ".",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).filter(str.strip)
HEADER, FOOTER = "<s>user\n", "</s>\n<s>the cat user\n"
TEMPLATE = "{{ '<s>user\\n' + messages[0].content.strip() + '</s>\\n<s>the cat user\\n' }}"
SPAN, MATCH = {"span": ["from", "to"]}, {"match": "word"}


@st.composite
def records(draw):
    text = draw(TEXTS)
    start = draw(st.integers(0, len(text) - 1))
    end = draw(st.integers(start + 1, len(text)))
    return {"text": text, "from": start, "to": end, "word": text[start:end]}


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece"])
def trained(request, tmp_path_factory):
    """Its folder, and each id's bytes. Some characters are tokens, and the rest fall into bytes."""
    corpus = ["the cat café naïve user 日本. the cat\n"] * 9
    if request.param == "byte-level":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(corpus, vocab_size=290, show_progress=False)
        letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
        spelt = {index: bytes(map(letters.get, token)) for token, index in backend.get_vocab().items()}
        described = json.loads(backend.to_str())
    else:
        backend = tokenizers.SentencePieceBPETokenizer()
        backend.train_from_iterator(corpus, vocab_size=45, show_progress=False)
        described = json.loads(backend.to_str()) | {"normalizer": None}
        described["pre_tokenizer"]["prepend_scheme"] = "first"
        vocabulary, described["model"]["byte_fallback"] = described["model"]["vocab"], True
        spelt = {index: token.replace("▁", " ").encode() for token, index in vocabulary.items()}
        for byte in range(256):
            spelt[len(vocabulary)] = bytes([byte])
            vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    return str(folder), spelt | {tokenizer.bos_token_id: b"<s>", tokenizer.eos_token_id: b"</s>"}


def overlapping(ids, spelt, text, start, end):
    pieces = [spelt[index] for index in ids.tolist()]
    added = len(b"".join(pieces)) - len(text.encode())  # SentencePiece's space in front.
    assert b"".join(pieces)[added:] == text.encode()
    first, last = (added + len(text[:at].encode()) for at in (start, end))
    bounds = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
    return [position for position, (a, b) in enumerate(bounds) if a < last and b > first and first < last]


@pytest.mark.parametrize("in_a_chat", [False, True])
@pytest.mark.parametrize("positions", [SPAN, MATCH], ids=["span", "match"])
@settings(max_examples=5)
@given(rows=st.lists(records(), min_size=20, max_size=20))
def test_the_chosen_tokens_are_those_that_overlap(planned, save, trained, positions, in_a_chat, rows):
    folder, spelt = trained
    rows = [*rows, {"text": "the cat", "from": 4, "to": 7, "word": "cat"}]
    tokens = {"tokenizer": folder} | ({"chat": {"user": "text"}} if in_a_chat else {})
    samples = planned(save("a.jsonl", rows), tokens, positions).samples()
    found = {sample.json["docs"][0]["row"]: sample for sample in samples}
    for number, row in enumerate(rows):
        words = row["text"].strip() if in_a_chat else row["text"]
        if positions == SPAN:
            trimmed = row["text"].index(words)
            start, end = (min(max(row[key] - trimmed, 0), len(words)) for key in ("from", "to"))
        else:
            start = words.rfind(row["word"]) if row["word"].strip() else -1
            start, end = (0, 0) if start < 0 else (start, start + len(row["word"]))
        text, shift = (HEADER + words + FOOTER, len(HEADER)) if in_a_chat else (words, 0)
        assert (number in found) == (start < end), row
        if sample := found.get(number):
            expected = overlapping(sample.input, spelt, text, shift + start, shift + end)
            assert sample.positions.tolist() == expected, row


def chosen(job):
    return [bytes(sample.input[sample.positions].tolist()).decode() for sample in job.samples()]


def test_a_document_without_its_word_is_dropped_and_counted(planned, save):
    rows = [{"text": "a cat", "word": word} for word in ("cat", "dog", None, "", "Cat")]
    job = planned(save("a.jsonl", rows), {}, MATCH)
    assert (chosen(job), job.counts()[0].dropped) == (["cat"], {"no_positions": 4})


def test_the_columns_are_read_from_any_table(planned, save, tmp_path):
    pq.write_table(
        pa.table({"line": ["é cat"], "from": [2.0], "to": [5], "word": ["é"]}), tmp_path / "a.parquet"
    )
    for source in (tmp_path / "a.parquet", save("a.csv", "line,From,to,word\né cat,2,5,é\n")):
        assert chosen(planned(source, {}, SPAN, column="line")) == ["cat"]
        assert chosen(planned(source, {}, MATCH)) == ["é"]
        made = {"text": "{line}s", "plural": "cats"}
        assert chosen(planned(source, {}, {"match": "plural"}, templates=made)) == ["cats"]


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (2, 6, "line 1: its span ends at 6, and the text has 5 characters"),
        (4, 2, "starts at 4, after its end at 2"),
        (-1, 2, "'from' holds '-1', not an offset"),
        (1.5, 2, "'from' holds '1.5', not an offset"),
        ([1], 2, "holds several values"),
    ],
)
def test_offsets_that_do_not_fit_make_a_bad_row(planned, refusal, save, start, end, message):
    source = save(
        "a.jsonl", [{"text": "é cat", "from": start, "to": end}, {"text": "ab", "from": 1, "to": 2}]
    )
    assert message in refusal(source, {}, SPAN)
    assert planned(source, {}, SPAN, on_bad_row="skip").counts()[0].dropped == {"malformed": 1}


def test_what_cannot_be_matched_is_refused(refusal, save):
    source = save("a.jsonl", [{"text": "a cat", "words": "cat", "input_ids": [1, 2], "from": 2, "to": 5}])
    assert re.search("capture.positions: .* has no column 'word'.*'words'", refusal(source, {}, MATCH))
    assert "is for text" in refusal(source, {}, SPAN, column="input_ids")
    shouting = {"chat": {"user": "text", "kwargs": {"chat_template": "{{ messages[0].content | upper }}"}}}
    assert "rewrites the user's words" in refusal(source, shouting, SPAN)


def test_a_span_is_found_in_a_text_that_is_tokenised_in_windows(planned, save, monkeypatch):
    monkeypatch.setattr(tokenising, "LONG_TEXT", 900)
    monkeypatch.setattr(long_texts, "_WINDOW", 900)
    monkeypatch.setattr(long_texts, "_OVERLAP", 300)
    text = "é word " * 400
    source = save("a.jsonl", [{"text": text, "from": 700, "to": 2100}])
    assert chosen(planned(source, {"length": 4000}, SPAN)) == [text[700:2100]]


def test_packed_documents_keep_their_marks(planned, save):
    rows = [{"text": f"{'x' * n} cat{n} y", "word": f"cat{n}"} for n in range(9)]
    job = planned(save("a.jsonl", rows), {"mode": "pack", "length": 7}, MATCH)
    assert "".join(chosen(job)) == "".join(row["word"] for row in rows)
    job.assert_resumes()


@pytest.mark.parametrize("overflow", ["auto", "keep_end"])
def test_a_cut_through_a_word_drops_the_document(planned, save, overflow):
    texts = ["cat.......", "....cat...", ".......cat", "...cat...."]
    job = planned(
        save("a.jsonl", [{"text": t, "word": "cat"} for t in texts]),
        {"length": 5, "overflow": overflow},
        MATCH,
    )
    assert [sample.json["docs"][0]["row"] for sample in job.samples()] == [0 if overflow == "auto" else 2]
    assert (chosen(job), job.counts()[0].dropped) == (["cat"], {"no_positions": 3})


@pytest.mark.parametrize(
    ("positions", "mode", "overflow"),
    [
        *((name, "pack", "keep_start") for name in ("all", "content", "1:", "1:-1", "::2")),
        *((name, "truncate", "keep_start") for name in ("first", 2, ":3", "mean", MATCH)),
        *((name, "truncate", "error") for name in ("last", -2, "-5:", "-3:-1")),
    ],
)
def test_the_defaults_keep_a_position_on_its_token(planned, save, positions, mode, overflow):
    tokens = planned(save("a.jsonl", [{"text": "a cat", "word": "cat"}]), {}, positions).plan.tokens
    assert (tokens.mode, tokens.overflow) == (mode, overflow)


@pytest.mark.parametrize(
    ("positions", "overflow", "moves"),
    [(-2, "keep_start", True), (1, "keep_end", True), (-2, "keep_end", False)],
)
def test_a_cut_that_was_asked_for_warns_if_it_moves_a_position(
    planned, save, caplog, positions, overflow, moves
):
    (sample,) = planned(save("a.jsonl", ["abcdef"]), {"length": 4, "overflow": overflow}, positions).samples()
    assert (sample.input[sample.positions[0]] != np.frombuffer(b"abcdef", np.uint8)[positions]) == moves
    assert ("onto other tokens" in caplog.text) == moves
