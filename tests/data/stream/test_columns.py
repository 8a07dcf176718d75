"""A column is what it holds; and columns that templates make."""

import json

import numpy as np
import pandas as pd
import pytest

from distcap.data.plan.planner import plan_data
from distcap.data.stream.lanes import Lanes
from distcap.errors import DistcapError
from distcap.job.fingerprint import fingerprint
from distcap.job.schema import parse_job
from tests.data.conftest import EOS
from tests.data.plan.test_planner import model_plan
from tests.data.stream.test_chat_fitting import CALLS, calling
from tests.data.stream.test_chats import chat
from tests.data.stream.test_documents import WHOLE, kept


def in_every_format(frame, folder):
    frame.to_csv(folder / "a.csv")
    frame.to_parquet(folder / "a.parquet")
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    return [folder / name for name in ("a.csv", "a.parquet", "a.jsonl")]


def as_arrays(value):
    """As pandas holds the lists of a Parquet file."""
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    return np.array(list(map(as_arrays, value))) if isinstance(value, list) else value


@pytest.mark.parametrize("spelt", [json.dumps, str, lambda value: str(as_arrays(value))])
def test_chats_saved_as_text_are_chats(planned, tmp_path, spelt):
    words = 'It\'s "} {" array(nan)\n'
    frame = pd.DataFrame({"messages": [spelt(chat(words, "b")), spelt(calling("f", {"on": True}))]})
    for source in in_every_format(frame, tmp_path):
        assert planned(source, CALLS).texts() == [words + "b", 'Go.f{"on": true}']


@pytest.mark.parametrize(
    "spelt", [str, lambda ids: str(np.array(ids)), lambda ids: str(list(np.array(ids))), "tensor({})".format]
)
def test_ids_saved_as_text_are_ids(planned, tmp_path, spelt):
    rows = [[5, 117, 9], list(range(90))]
    frame = pd.DataFrame({"input_ids": [spelt([*row, 0]) for row in rows]})
    frame["attention_mask"] = [spelt([1] * len(row) + [0]) for row in rows]
    for source in in_every_format(frame, tmp_path):
        assert planned(source, WHOLE).tokens() == rows


def test_ids_that_numpy_shortened_are_refused(refusal, save):
    assert "'...' in place of" in refusal(save("a.jsonl", [{"ids": str(np.ones(2000, int))}]))


def test_text_that_only_resembles_a_list_stays_text(planned, save, caplog):
    texts = ["[1]", "[sic] and so on", "Prose."]
    assert planned(save("a.jsonl", texts)).texts() == texts
    assert not caplog.text
    assert planned(save("b.jsonl", ["['a', 'b']"])).texts() == ["['a', 'b']"]
    assert "as they are spelt" in caplog.text
    source = save("c.jsonl", ["[3, 1, 2]"])
    assert planned(source, WHOLE).tokens() == [[3, 1, 2]]
    assert "read as token ids" in caplog.text
    assert planned(source, templates={"text": "{text}"}).texts() == ["[3, 1, 2]"]


@pytest.mark.parametrize(
    ("ids", "mask"),
    [("input_ids", "attention_mask"), ("chosen_input_ids", "chosen_attention_mask"), ("tokens", "mask")],
)
def test_what_the_mask_leaves_out_is_not_run(planned, tmp_path, ids, mask):
    frame = pd.DataFrame({ids: [[5, 6, -1], [-1, -1, 7], [0, 0, 0]], mask: [[1, 1, 0], [0, 0, 1], [0, 0, 0]]})
    for source in in_every_format(frame, tmp_path):
        samples, counts = planned(source, positions="last", column=ids).lane()
        assert [(s.input.tolist(), s.positions.tolist()) for s in samples] == [([5, 6], [1]), ([7], [0])]
        assert counts.dropped == {"empty": 1}


@pytest.mark.parametrize(("row", "pad"), [([5, EOS, EOS], EOS), ([EOS, EOS, 5], EOS), ([5, 6, 0, 0], 0)])
def test_padding_with_no_mask_gets_a_warning(planned, save, caplog, row, pad):
    masked = {"ids": row, "attention_mask": [int(token != pad) for token in row]}
    planned(save("a.jsonl", [masked, {"ids": [5, 7, 7, EOS], "attention_mask": [1] * 4}]), WHOLE)
    assert not caplog.text
    assert planned(save("b.jsonl", [{"ids": row}, {"ids": [5, 6, 7]}]), WHOLE).tokens() == [row, [5, 6, 7]]
    assert f"1 of 2 sampled rows of ids start or end in a run of the id {pad}," in caplog.text


def test_tuples_and_bare_ids_are_not_taken_for_prose(planned, save, caplog):
    assert planned(save("a.csv", 'input_ids\n"(5, 6)"\n"(7,)"\n'), WHOLE).tokens() == [[5, 6], [7]]
    assert planned(save("b.csv", "token_ids\n5 6\n7\n"), WHOLE).tokens() == [[5, 6], [7]]
    assert planned(save("c.jsonl", [{"messages": str(tuple(chat("a", "b")))}]), CALLS).texts() == ["ab"]
    assert not caplog.text
    assert planned(save("d.txt", "5 6 7\n")).texts() == ["5 6 7"]
    assert "data.kind=ids" in caplog.text


def test_masks_that_are_not_of_padding(planned, refusal, save, caplog):
    assert planned(save("a.jsonl", [{"ids": [5, 6, 7], "mask": [0, 0, 1]}]), WHOLE).tokens() == [[5, 6, 7]]
    assert "'mask' does not mark padding" in caplog.text
    assert "one for each id" in refusal(save("b.jsonl", [{"ids": [5, 6], "attention_mask": [1]}]))


@pytest.mark.parametrize("loader", [False, True])
def test_ids_need_no_tokenizer_when_nothing_is_added(save, tmp_path, loader):
    save("model/config.json", '{"model_type": "gpt2"}')
    model = model_plan(str(tmp_path / "model"), vocab_size=None if loader else 60)

    def tokens(**keys):
        settings = {"model": {"loader": "a:b"} if loader else {"name": model.name}, "tokens": keys}
        data = {"source": save("a.jsonl", [[5, 59], [7]]), "shuffle": False}
        job = parse_job(settings | {"output": "x", "data": data, "capture": {"hooks": "resid_pre.0"}})
        return [sample.input.tolist() for sample in Lanes(job, plan_data(job, model)).open("train", 0)]

    assert tokens(bos=False, mode="chunk") == [[5, 59], [7]]
    assert tokens(bos=False, separator=0) == [[5, 59, 0, 7]]
    with pytest.raises(
        DistcapError, match=r"Ids need none if you set tokens\.bos=false and tokens\.separator"
    ):
        tokens(bos=False)


def test_a_column_with_exponents_holds_numbers(planned, save):
    assert planned(save("a.csv", "claim,score\na,-0.25\nb,-1.3e-05\nc,2E3\nd,nan\n")).texts() == list("abcd")


@pytest.mark.parametrize("depth", [101, 900])
def test_a_kept_value_that_is_nested_too_deeply_is_malformed(planned, refusal, save, depth):
    source = save("a.jsonl", '{"text": "a", "x": 1}\n{"text": "b", "x": ' + "[" * depth + "]" * depth + "}\n")
    assert "line 2" in refusal(source, keep="x")
    assert planned(source, keep="x", on_bad_row="skip").counts()[0].dropped == {"malformed": 1}


CITIES = pd.DataFrame({"City": ["Oslo", "{country}"], "country": ["Norway", "{{x}}"], "label": ["1", "0"]})


def test_templates_make_the_document_and_keep_all_keeps_the_rest(planned, tmp_path):
    for source in in_every_format(CITIES, tmp_path):
        job = planned(source, WHOLE, templates={"claim": "{{{city}}} is in {country}."}, keep="*")
        assert job.texts() == ["{Oslo} is in Norway.", "{{country}} is in {{x}}."]
        assert kept(job) == CITIES.to_dict("records")
        job.assert_resumes(places=2)


def test_a_templates_column_serves_wherever_a_column_does(planned, tmp_path):
    templates = {"pair": "{city}/{label}", "country": "in {country}", "question": "{city} {country}?"}
    keys = {"chat": CALLS["chat"] | {"user": "question", "assistant": "label"}}
    for source in in_every_format(CITIES, tmp_path):
        job = planned(source, keys, templates=templates, where={"pair": "Oslo/1"}, keep="country")
        assert (job.texts(), kept(job)) == (["Oslo in Norway?1"], [{"country": "in Norway"}])


def test_a_template_of_a_null_is_null_and_of_a_missing_column_malformed(planned, refusal, save):
    rows, templates = [{"a": {"b": ["é"]}}, {"a": None}], {"text": "= {a.b}"}
    job = planned(save("a.jsonl", rows), templates=templates)
    assert (job.texts(), job.counts()[0].dropped) == (['= ["é"]'], {"null": 1})
    assert "line 3: no column 'a.b', only 'c'" in refusal(
        save("b.jsonl", [*rows, {"c": 1}]), templates=templates
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"templates": {"text": "{cty}"}}, "has no column 'cty'"),
        ({"templates": {"text": "{city} }"}}, "a brace that names no column"),
        ({"templates": {"text": {"city": None}}}, "Put quotes around"),
        ({"templates": {"claim": "{city}"}, "column": "country"}, "nothing uses the column 'claim'"),
    ],
)
def test_a_wrong_template_is_refused(refusal, tmp_path, data, cause):
    for source in in_every_format(CITIES, tmp_path):
        message = refusal(source, **data)
        assert message.startswith("data.templates")
        assert cause in message


def test_keep_all_leaves_out_a_nested_document_and_its_mask(planned, save):
    source = save("a.jsonl", [{"enc": {"input_ids": [5, 0], "attention_mask": [1, 0], "n": 1}, "label": 2}])
    job = planned(source, WHOLE, column="enc.input_ids", keep="*")
    assert (job.tokens(), kept(job)) == ([[5]], [{"enc": {"n": 1}, "label": 2}])


def test_a_template_named_like_a_secret_is_part_of_the_job():
    settings = {"output": "x", "tokens": {"tokenizer": "x"}}
    jobs = [parse_job(settings | {"data": {"source": "x", "templates": {"token": text}}}) for text in "ab"]
    assert fingerprint(jobs[0]) != fingerprint(jobs[1])


@pytest.mark.parametrize("wrapped", [json.dumps, lambda messages: {"messages": messages}])
def test_chats_in_a_wrapping_get_a_warning(planned, save, caplog, wrapped):
    planned(save("a.jsonl", [json.dumps(wrapped(chat("a", "b")))]))
    assert "as they are spelt" in caplog.text


def test_a_lone_part_is_read_and_a_lost_function_call_is_noticed(planned, save, caplog):
    question = {"role": "user", "content": {"type": "text", "text": "Go."}}
    call = {"role": "assistant", "content": "", "function_call": {"name": "weather"}}
    assert planned(save("a.jsonl", [{"messages": [question, call]}]), CALLS).texts() == ["Go."]
    assert "'function_call'" in caplog.text
