"""The three modes, the budgets and the positions."""

import gzip
import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.conftest import BOS, EOS, save_byte_tokenizer
from tests.support.jobs import make_texts

TEXTS = st.lists(st.text(min_size=1, max_size=20).filter(str.strip), min_size=1, max_size=8)
A, B, C, D, E = b"abcde"


@given(TEXTS, st.integers(3, 12), st.booleans(), st.sampled_from(["auto", "none", EOS]))
def test_packing_loses_and_invents_no_token(planned, save, texts, length, bos, separator):
    texts = [text for text in texts if "s>" not in text] or ["a"]
    job = planned(save("a.jsonl", texts), {"length": length, "bos": bos, "separator": separator})
    sequences = job.tokens()
    assert job.texts() == texts
    assert [token for tokens in sequences for token in tokens if token < BOS] == list("".join(texts).encode())
    assert {len(tokens) for tokens in sequences[:-1]} <= {length}
    assert all(tokens[0] == BOS for tokens in sequences) or not bos
    assert all(pair != (BOS, BOS) for tokens in sequences for pair in itertools.pairwise(tokens))
    if separator == EOS:
        assert sum(tokens.count(EOS) for tokens in sequences) == len(texts) - 1
    (counts,) = job.counts()
    assert (counts.docs, counts.source_bytes) == (len(texts), len("".join(texts).encode()))
    job.assert_resumes(places=4)


@settings(max_examples=25)
@given(TEXTS, st.integers(3, 12))
def test_chunking_loses_and_invents_no_token(planned, save, framing_tokenizer, texts, length):
    job = planned(save("a.jsonl", texts), {"length": length, "mode": "chunk", "tokenizer": framing_tokenizer})
    room = length - 2
    raws = [text.encode() for text in texts]
    assert job.tokens() == [
        [BOS, *raw[at : at + room], EOS] for raw in raws for at in range(0, len(raw), room)
    ]
    assert job.texts() == texts
    job.assert_resumes(places=4)


@settings(max_examples=25)
@given(TEXTS, st.integers(3, 12), st.sampled_from(["keep_start", "keep_end"]))
def test_truncation_keeps_the_asked_end(planned, save, framing_tokenizer, texts, length, overflow):
    keys = {"length": length, "mode": "truncate", "overflow": overflow, "tokenizer": framing_tokenizer}
    job = planned(save("a.jsonl", texts), keys)
    room = length - 2
    kept = [text.encode()[:room] if overflow == "keep_start" else text.encode()[-room:] for text in texts]
    assert job.tokens() == [[BOS, *raw, EOS] for raw in kept]
    assert job.counts()[0].truncated == sum(len(text.encode()) > room for text in texts)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [[BOS, A, B, C], [BOS, D, BOS, E]]),
        ({"bos": False}, [[A, B, C, BOS], [D, BOS, E]]),
        ({"separator": "none"}, [[BOS, A, B, C], [BOS, D, E]]),
        ({"separator": EOS}, [[BOS, A, B, C], [BOS, EOS, D, EOS], [BOS, E]]),
    ],
)
def test_packed_layout(planned, save, keys, expected):
    assert planned(save("a.jsonl", ["abc", "d", "e"]), {"length": 4} | keys).tokens() == expected


def test_documents_that_bring_their_own_bos_do_not_get_a_second(planned, save, framing_tokenizer):
    source = save("a.jsonl", [{"ids": [BOS, A, EOS]}, {"ids": [BOS, B, BOS]}, {"ids": [C]}])
    assert planned(source).tokens() == [[BOS, A, EOS, BOS, B, BOS, C]]
    framed = planned(source, {"mode": "truncate", "tokenizer": framing_tokenizer})
    assert framed.tokens() == [[BOS, A, EOS], [BOS, B, BOS, EOS], [BOS, C, EOS]]


@pytest.mark.parametrize(
    ("framing", "bos", "expected"),
    [
        (False, "auto", [A]),
        (False, True, [BOS, A]),
        (True, "auto", [BOS, A, EOS]),
        (True, True, [BOS, A, EOS]),
        (True, False, [A]),
    ],
)
def test_bos_outside_pack_mode(planned, save, byte_tokenizer, framing_tokenizer, framing, bos, expected):
    keys = {"mode": "truncate", "bos": bos, "tokenizer": framing_tokenizer if framing else byte_tokenizer}
    assert planned(save("a.jsonl", ["a"]), keys).tokens() == [expected]


def test_bos_falls_back_to_eos_and_is_refused_where_there_is_none(planned, refusal, save, tmp_path):
    source = save("a.jsonl", ["a"])
    only_eos = save_byte_tokenizer(tmp_path / "eos", bos_token=None)
    assert planned(source, {"tokenizer": only_eos}).tokens() == [[EOS, A]]
    neither = save_byte_tokenizer(tmp_path / "neither", bos_token=None, eos_token=None)
    assert "tokens.bos=false" in refusal(source, {"tokenizer": neither})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_truncation_equals_the_tokenizers_own(planned, save, name):
    from transformers import AutoTokenizer

    texts = [*make_texts(20), "Naïve café — 東京"]
    job = planned(save("a.jsonl", texts), {"tokenizer": name, "mode": "truncate", "length": 16})
    assert (
        job.tokens() == AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=16).input_ids
    )
    assert len(job.plan.tokens.revision) == 40


def test_a_tokenizer_without_a_fast_backend(planned, save, tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    job = planned(save("a.jsonl", ["ab"]), {"tokenizer": str(tmp_path / "byt5"), "mode": "truncate"})
    assert job.tokens() == [[A + 3, B + 3, 1]]


def test_short_and_long_documents_are_dropped_and_counted(planned, save):
    source = save("a.jsonl", ["a", "abc", "abcde"])
    samples, counts = planned(
        source, {"mode": "truncate", "length": 4, "min_length": 2, "overflow": "drop"}
    ).lane()
    assert [(sample.ordinal, len(sample.input)) for sample in samples] == [(0, 3)]
    assert counts.dropped == {"short": 1, "too_long": 1}
    samples, counts = planned(source, {"mode": "chunk", "length": 4, "min_length": 2}).lane()
    assert ([len(sample.input) for sample in samples], counts.dropped) == ([3, 4], {"short": 2})


def test_last_refuses_to_cut_off_the_last_token(planned, refusal, save):
    source = save("a.jsonl", ["abc", "abcde"])
    message = refusal(source, {"length": 4}, positions="last")
    assert "a.jsonl, line 2" in message
    assert "tokens.overflow" in message
    samples = planned(source, {"length": 4, "overflow": "keep_end"}, positions="last").samples()
    assert [sample.input[sample.positions].tolist() for sample in samples] == [[C], [E]]


def test_content_is_chosen_by_token_id(planned, save):
    (sample,) = planned(save("a.jsonl", ["a</s>b", "c"]), positions="content").samples()
    assert sample.input.tolist() == [BOS, A, EOS, B, BOS, C]
    assert sample.positions.tolist() == [1, 3, 5]
    assert sample.special.tolist() == [True, False, True, False, True, False]


@pytest.mark.parametrize("positions", ["content", "mean"])
def test_a_sequence_with_no_position_leaves_a_gap(planned, save, positions):
    job = planned(save("a.jsonl", ["a", "</s>", "b"]), {"mode": "truncate"}, positions=positions)
    samples, counts = job.lane()
    assert [sample.ordinal for sample in samples] == [0, 2]
    assert all((sample.positions is None) == (positions == "mean") for sample in samples)
    assert (counts.docs, counts.dropped) == (2, {"no_positions": 1})
    job.assert_resumes()


@pytest.mark.parametrize("lanes", [1, 3, 7])
@pytest.mark.parametrize("mode", ["pack", "truncate", "chunk"])
def test_max_docs_is_exact(planned, save, lanes, mode):
    source = save("a.jsonl", [*make_texts(150), "", {"text": None}])
    job = planned(source, {"mode": mode, "length": 32}, max_docs=20, lanes=lanes, shuffle=True)
    assert len(job.plan.lanes) == lanes
    assert len(job.documents()) == sum(counts.budget_used for counts in job.counts()) == 20
    assert not any(counts.exhausted for counts in job.counts())
    job.assert_resumes(places=3)


@pytest.mark.parametrize("lanes", [1, 3, 7])
def test_max_tokens_rounds_up_to_whole_sequences(planned, save, lanes):
    job = planned(save("a.jsonl", make_texts(150)), {"length": 32}, max_tokens=130, lanes=lanes, shuffle=True)
    assert [len(tokens) for tokens in job.tokens()] == [32] * 5
    assert job.plan.volumes["train"].tokens == 160
    job.assert_resumes(places=3)


def test_max_tokens_ends_with_the_document_that_reaches_it(planned, save):
    assert planned(save("a.jsonl", ["abc", "de", "a"]), {"mode": "truncate"}, max_tokens=4).texts() == [
        "abc",
        "de",
    ]


@pytest.mark.parametrize("budget", [{"max_tokens": 1000}, {"max_docs": 50}, {"max_docs": 2}])
def test_a_dry_lane_says_so_and_repeats_nothing(planned, save, budget):
    job = planned(save("a.jsonl", ["abc", "de"]), **budget)
    assert job.texts() == ["abc", "de"]
    assert job.counts()[0].exhausted


@pytest.mark.parametrize("mode", ["pack", "truncate", "chunk"])
def test_validation_shares_no_document_with_training(planned, save, small_scale, mode):
    source = save("a.jsonl", [*make_texts(200, longest=10), *[""] * 30])
    job = planned(source, {"mode": mode, "length": 16}, validation_tokens=200, shuffle=True, lanes=3)
    train, validation = job.documents(), job.documents("validation")
    assert not train.keys() & validation.keys()
    assert len(train) + len(validation) == 200
    assert 200 <= sum(map(len, job.tokens("validation"))) < 200 + 3 * 16
    assert (
        sum(c.dropped.get("empty", 0) for split in ("train", "validation") for c in job.counts(split)) == 30
    )
    assert job.lane(1)[0][0].ordinal == 0
    job.assert_resumes(places=3)
    job.assert_resumes("validation", places=3)


def test_gzip_ratio_matches_the_standard_library(planned, save):
    for sample in planned(save("a.jsonl", make_texts(5)), {"length": 64, "gzip_ratio": True}).samples():
        raw = struct.pack(f">{len(sample.input)}i", *sample.input)
        assert sample.json["gzip_ratio"] == len(gzip.compress(raw, 9)) / len(raw)
