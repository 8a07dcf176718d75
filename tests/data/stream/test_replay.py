"""Another job's output as the source."""

import shutil

import pytest

import distcap
from distcap.errors import DistcapError
from tests.support.jobs import make_texts, read_manifest, shard_bytes, write_jsonl


def tokenise(output, source, tokenizer, tokens=None, positions="all", **data):
    settings = {
        "output": str(output),
        "data": {"source": str(source)} | data,
        "tokens": {"tokenizer": str(tokenizer)} | (tokens or {}),
        "capture": {"positions": positions},
        "shards": {"size": "40kB"},
    }
    distcap.run(settings)
    return output


@pytest.fixture(scope="module")
def packed(tmp_path_factory, corpus, byte_tokenizer):
    output = tmp_path_factory.mktemp("packed") / "out"
    return tokenise(output, corpus, byte_tokenizer, {"length": 64}, lanes=2, validation_tokens=300)


def test_sequences_keys_splits_and_provenance_are_kept(packed, tmp_path, byte_tokenizer):
    again = tokenise(tmp_path / "again", packed, byte_tokenizer, {"length": 64, "mode": "pack", "bos": True})
    assert len(shard_bytes(packed)) > 6
    assert shard_bytes(again) == shard_bytes(packed)
    assert read_manifest(again)["totals"] == read_manifest(packed)["totals"]


def test_a_replay_resumes_and_takes_positions_and_a_budget(planned, packed):
    job = planned(packed, positions="content", max_tokens=64 * 30)
    assert [len(tokens) for tokens in job.tokens()] == [64] * 30
    assert all(
        sample.positions.tolist() == (sample.input < 256).nonzero()[0].tolist() for sample in job.samples()
    )
    job.assert_resumes(places=4)
    job.assert_resumes("validation", places=2)


def test_a_capture_of_the_tokens_equals_a_capture_of_the_text(tmp_path, corpus, tiny_model):
    def capture(name, **data):
        settings = {
            "model": {"name": str(tiny_model)},
            "capture": {"hooks": "resid_post.0"},
            "tokens": {"length": 32},
        }
        distcap.run(settings | {"output": str(tmp_path / name), "data": data})
        return shard_bytes(tmp_path / name)

    tokens = tokenise(tmp_path / "tokens", corpus, tiny_model, {"length": 32}, max_tokens=600)
    direct = capture("direct", source=str(corpus), max_tokens=600)
    assert capture("replayed", source=str(tokens), max_tokens=600) == direct
    assert capture("twice", source=str(tmp_path / "direct")) == direct


def test_assistant_positions_and_gaps_are_kept(planned, save, tmp_path, byte_tokenizer):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "yes"}]
    source = save("a.jsonl", [{"messages": turns[:1]}, {"messages": turns}])
    keys = {"chat": {"kwargs": {"chat_template": "{% for m in messages %}{{ m.content }}:{% endfor %}"}}}
    output = tokenise(tmp_path / "out", source, byte_tokenizer, keys, "assistant", shuffle=False)
    (sample,) = planned(output, positions="assistant").samples()
    assert (sample.ordinal, bytes(sample.input[sample.positions].tolist())) == (1, b"yes")


@pytest.mark.parametrize(
    ("tokens", "data", "expected"),
    [
        ({"length": 32}, {}, "tokens.length is 32"),
        ({"mode": "chunk"}, {}, "tokens.mode is chunk"),
        ({"bos": False}, {}, "tokens.bos"),
        ({}, {"where": {"a": 1}}, "data.where"),
        ({}, {"validation_tokens": 5}, "data.validation_tokens"),
        ({}, {"max_docs": 5}, "Use data.max_tokens"),
        ({}, {"positions": "assistant"}, "does not record the assistant's turns"),
        ({}, {"positions": "last"}, "one document a sequence"),
        ({"tokenizer": "distilbert/distilgpt2"}, {}, "another vocabulary"),
    ],
)
def test_conflicts_are_refused(refusal, packed, tokens, data, expected):
    assert expected in refusal(packed, tokens, **data)


def test_truncated_documents_have_no_last_token(planned, refusal, tmp_path, corpus, byte_tokenizer):
    output = tokenise(tmp_path / "out", corpus, byte_tokenizer, {"mode": "truncate", "length": 16})
    assert "lost their last token" in refusal(output, positions="last")
    assert len(planned(output, {"overflow": "keep_start"}, positions="last", max_docs=7).samples()) == 7


def test_an_unfinished_or_replaced_source_is_refused(planned, refusal, tmp_path, packed, byte_tokenizer):
    source = shutil.copytree(packed, tmp_path / "source")
    job = planned(source)
    (source / "manifest.json").unlink()
    assert "no manifest yet" in refusal(source)
    shutil.rmtree(source)
    tokenise(source, write_jsonl(tmp_path / "a.jsonl", make_texts(3)), byte_tokenizer)
    with pytest.raises(DistcapError, match="changed since the job was planned"):
        job.samples()


def test_an_output_on_s3_is_a_source(planned, bucket, corpus, byte_tokenizer):
    output = tokenise(f"{bucket}/tokens", corpus, byte_tokenizer, shuffle=False)
    assert planned(output).texts() == make_texts(120)
