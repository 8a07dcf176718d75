"""A conversation's words reach the model, however they were written and whatever the template expects."""

import dataclasses
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.data.stream.test_chats import chat, templated


def each(turn):
    return templated("{% for m in messages %}" + turn + "{% endfor %}")


PRINTS = each("[{{ m.role }}]{{ m.content }}")
KNOWS_THREE = each(
    "{% if m.role in ['system', 'user', 'assistant'] %}[{{ m.role }}]{{ m.content }}{% endif %}"
)
CALLS = each(
    "{{ tools | tojson if tools and loop.first }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)


def said(role, content):
    return {"role": role, "content": content}


def calling(name, arguments):
    return [
        *chat("Go."),
        said("assistant", "") | {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
    ]


def as_released(job):
    """With the plan of an output that has no `reading`."""
    stored = job.plan.model_dump(mode="json")
    del stored["tokens"]["reading"]
    return dataclasses.replace(job, plan=type(job.plan).model_validate(stored))


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content if m.content is string else '' }}",
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}",
    ],
)
def test_text_and_parts_give_the_same_words_on_any_template(planned, save, turn, caplog):
    parts = [{"type": "text", "text": "Do ferns "}, {"type": "input_text", "text": "flower?", "image": None}]
    source = save("a.jsonl", [chat(parts, ["N", "o."]), chat("Do ferns flower?", "No.")])
    keys = each("[{{ m.role }}]" + turn)
    assert planned(source, keys).texts() == ["[user]Do ferns flower?[assistant]No."] * 2
    samples = planned(source, keys, positions="assistant").samples()
    assert [bytes(sample.input[sample.positions].tolist()) for sample in samples] == [b"No."] * 2
    assert not caplog.text


def test_a_part_that_is_not_text_is_refused_by_a_template_of_text(refusal, save):
    assert "part of the type 'image'" in refusal(save("a.jsonl", [chat([{"type": "image"}])]), PRINTS)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat([{"type": "image_url", "image_url": {"url": "a.png"}}, "What is it?"])},
        {"messages": [{"role": "user", "content": "What is it?", "images": ["a.png"]}]},
        {"messages": chat("<image>\nWhat is it?"), "image": "a.png"},
    ],
)
def test_a_conversation_with_an_image_is_refused_by_any_template(planned, refusal, save, record):
    keys = each("{% for part in m.content %}{{ part.type or part }}{% endfor %}")
    assert "conversations with images or sound are not supported" in refusal(save("a.jsonl", [record]), keys)
    words = {"messages": chat("What is SVG's <image>?"), "image": None}
    assert len(planned(save("b.jsonl", [record, words]), keys, on_bad_row="skip").samples()) == 1


def test_a_tools_result_is_written_as_json(planned, save):
    source = save("a.jsonl", [[said("tool", {"wet": True}), said("tool", [])]])
    assert planned(source, PRINTS).texts() == ['[tool]{"wet": true}[tool][]']
    assert planned(source, each("{{ m.content | tojson }}")).texts() == ['{"wet": true}[]']


def test_the_usual_synonyms_of_roles_are_mapped(planned, save):
    source = save("a.jsonl", [[said("developer", "s"), said("Human", "q"), said("model", "a")]])
    keys = {"chat": KNOWS_THREE["chat"] | {"system": "unused"}}
    assert planned(source, keys).texts() == ["[system]s[user]q[assistant]a"]


def test_a_template_keeps_a_synonym_that_it_knows(planned, save):
    source = save("a.jsonl", [[said("human", "q"), said("ipython", "r")]])
    keys = each("{{ {'human': 'H', 'ipython': 'I'}[m.role] }}{{ m.content }}")
    assert planned(source, keys).texts() == ["HqIr"]


def test_a_turn_that_the_template_passes_over_is_a_malformed_record(planned, refusal, save):
    source = save("a.jsonl", [chat("q"), [*chat("Is it 4?"), said("critic", "4")]])
    assert "a.jsonl, line 2: the chat template leaves out its turn of the role 'critic'" in refusal(
        source, KNOWS_THREE
    )
    assert planned(source, KNOWS_THREE, on_bad_row="skip").counts()[0].dropped == {"malformed": 1}


@pytest.mark.parametrize(
    ("messages", "turn", "lost"),
    [
        ([said("system", "Be brief."), *chat("q")], "{{ m.content if m.role == 'user' }}", "role 'system'"),
        (chat("A long question"), "{{ m.content[:6] }}", "role 'user'"),
        (calling("water", {}), "{{ m.content }}", "tool calls"),
        (chat("q", "<think>Hm.</think>a"), "{{ m.content.split('</think>')[-1] }}", None),
        (chat('Say "é"\nnow'), "{{ m.content | upper }}", None),
        (chat('Say "é"\nnow'), "{{ m.content | tojson }}", None),
    ],
)
def test_words_that_the_template_leaves_out_get_one_warning(planned, save, caplog, messages, turn, lost):
    planned(save("a.jsonl", [messages, messages]), each(turn)).samples()
    assert len(caplog.messages) == bool(lost)
    assert all("a.jsonl, line 1" in message and lost in message for message in caplog.messages)


def test_tool_calls_and_tools_are_the_same_in_every_format(planned, save, tmp_path, caplog):
    calls = [("water", {"plant": "fern"}), ("dim", {"level": 3})]
    rows = [{"messages": calling(*call), "tools": [{"name": call[0], call[0]: 1}]} for call in calls]
    as_text = [
        {"messages": calling(name, json.dumps(given)), "tools": json.dumps([{"name": name, name: 1}])}
        for name, given in calls
    ]
    # Left to itself, pyarrow 21 sorts a struct's fields.
    tool = pa.struct({"name": pa.string(), "water": pa.int64(), "dim": pa.int64()})
    tools = pa.array([row["tools"] for row in rows], pa.list_(tool))
    pq.write_table(
        pa.Table.from_pylist(rows).drop("tools").append_column("tools", tools), tmp_path / "structs.parquet"
    )

    def json_lists(name):
        items = pa.array([json.dumps(item) for row in rows for item in row[name]], pa.json_())
        return pa.ListArray.from_arrays([0, len(items) // 2, len(items)], items)

    table = pa.table({name: json_lists(name) for name in rows[0]})
    pq.write_table(table, tmp_path / "json.parquet")
    pa.feather.write_feather(table, tmp_path / "json.arrow")
    save("a.jsonl", rows)
    save("text.jsonl", as_text)
    for name in ("a.jsonl", "text.jsonl", "structs.parquet", "json.parquet", "json.arrow"):
        assert planned(tmp_path / name, CALLS).texts() == [
            '[{"name": "water", "water": 1}]Go.water{"plant": "fern"}',
            '[{"name": "dim", "dim": 1}]Go.dim{"level": 3}',
        ]
    assert not caplog.text


def test_an_argument_that_is_null_in_json_stays(planned, save):
    assert planned(save("a.jsonl", [calling("f", {"a": None})]), CALLS).texts() == ['Go.f{"a": null}']


def test_a_system_prompt_that_is_a_columns_name_gets_a_warning(planned, tmp_path, caplog):
    pq.write_table(pa.table({"question": ["q"], "persona": ["p"]}), tmp_path / "a.parquet")
    keys = {"chat": PRINTS["chat"] | {"user": "question", "system": "persona"}}
    assert planned(tmp_path / "a.parquet", keys).texts() == ["[system]persona[user]q"]
    assert "given the word 'persona'" in caplog.text


def test_a_released_plan_keeps_its_tokens(planned, save, tmp_path):
    source = save("a.jsonl", [[said("human", [{"text": "q"}])]])
    assert as_released(planned(source, PRINTS)).texts() == ["[human][{'text': 'q'}]"]
    rows = [{"messages": calling("f", {name: 1}), "tools": [{"name": "f"}]} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert as_released(planned(tmp_path / "a.parquet", CALLS)).texts()[0] == 'Go.f{"a": 1, "b": null}'
    source = save("b.jsonl", [{"input_ids": [5, 0], "attention_mask": [1, 0]}])
    assert as_released(planned(source, {"mode": "truncate"})).tokens() == [[5, 0]]
