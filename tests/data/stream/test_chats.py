"""Conversations, through the chat template."""

import csv
import io
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.conftest import BOS

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL = {"tokenizer": INSTRUCT}


def chat(*turns):
    return [
        {"role": role, "content": turn} for role, turn in zip(itertools.cycle(["user", "assistant"]), turns)
    ]


CHATS = [
    chat("What is 2 + 2?", "It is 4.", "And in Japanese?", "四 (よん) 🙂"),
    chat("Say assistant", "assistant"),
    [{"role": "system", "content": "Be brief."}, *chat("Same words", "Same words")],
]


@pytest.fixture(scope="module")
def smol():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(INSTRUCT)


def ids_of(smol, messages, **options):
    return smol.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def templated(template, **keys):
    return {"chat": {"kwargs": {"chat_template": template} | keys}}


def turns_of(sample):
    """The tokens of each run of stored positions."""
    runs = itertools.groupby(enumerate(sample.positions), lambda pair: pair[1] - pair[0])
    return [[int(sample.input[position]) for _, position in run] for _, run in runs]


@pytest.mark.slow
def test_chat_ids_equal_the_templates_in_every_form(planned, save, tmp_path, smol):
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    share_gpt = [
        [{"from": speakers[m["role"]], "value": m["content"]} for m in messages] for messages in CHATS
    ]
    pq.write_table(pa.table({"messages": CHATS, "id": [1, 2, 3]}), tmp_path / "a.parquet")
    cells = io.StringIO()
    csv.writer(cells).writerows([["id", "messages"], *enumerate(map(json.dumps, CHATS))])
    for source in (
        save("a.jsonl", [{"messages": messages, "source": "x"} for messages in CHATS]),
        save("a.json", json.dumps([{"conversations": messages} for messages in share_gpt])),
        save("bare.jsonl", CHATS),
        save(
            "mixed.jsonl", [[{"from": m["role"], "content": m["content"]} for m in turns] for turns in CHATS]
        ),
        save("a.csv", cells.getvalue()),
        tmp_path / "a.parquet",
    ):
        assert planned(source, SMOL).tokens() == [ids_of(smol, messages) for messages in CHATS]


def test_assistant_positions_decode_to_the_assistants_words(planned, save, smol):
    source = save("a.jsonl", [{"messages": messages} for messages in [*CHATS, chat("Unanswered")]])
    samples, counts = planned(source, SMOL, positions="assistant").lane()
    found = [[smol.decode(turn) for turn in turns_of(sample)] for sample in samples]
    assert found == [[m["content"] for m in messages if m["role"] == "assistant"] for messages in CHATS]
    assert counts.dropped == {"no_positions": 1}


@pytest.mark.parametrize("mode", ["pack", "chunk"])
def test_assistant_positions_follow_the_cuts(planned, save, smol, mode):
    source = save("a.jsonl", [{"messages": messages} for messages in CHATS])
    job = planned(source, SMOL | {"mode": mode, "length": 9}, positions="assistant")
    stored = [token for sample in job.samples() for token in sample.input[sample.positions]]
    assert smol.decode(stored) == "It is 4.四 (よん) 🙂assistantSame words"
    job.assert_resumes(places=3)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content | trim }}.", b"reply"),
        ("{{ m.content | upper }}.", b" REPLY "),
        ("{% generation %}{{ m.content }}.{% endgeneration %}", b" reply ."),
    ],
)
def test_templates_that_rewrite_or_mark_a_turn(planned, save, turn, expected):
    template = "{% for m in messages %}{% if m.role == 'user' %}<{{ m.content }}>"
    template += "{% else %}TURN{% endif %}{% endfor %}"
    source = save("a.jsonl", [{"messages": chat("reply", " reply ", "again", " reply ")}])
    (sample,) = planned(source, templated(template.replace("TURN", turn)), positions="assistant").samples()
    assert list(map(bytes, turns_of(sample))) == [expected] * 2


@pytest.mark.parametrize("keys", [{}, {"bos": True}, {"mode": "pack"}])
def test_a_templates_bos_is_not_doubled(planned, save, framing_tokenizer, keys):
    keys = keys | templated("{{ bos_token }}{{ messages[0].content }}") | {"tokenizer": framing_tokenizer}
    assert planned(save("a.jsonl", [{"messages": chat("ab")}]), keys).tokens() == [[BOS, *b"ab"]]


def test_plain_columns_are_wrapped(planned, save, smol):
    source = save("a.csv", "Question,Answer\nWhy?,007\nHow?,\n")
    system = [{"role": "system", "content": "Be brief."}]
    both = planned(
        source, SMOL | {"chat": {"user": "question", "assistant": "answer", "system": "Be brief."}}
    )
    assert both.tokens() == [ids_of(smol, system + chat("Why?", "007"))]
    assert both.counts()[0].dropped == {"empty": 1}
    for prompt, expected in (("auto", True), (False, False)):
        asked = planned(source, SMOL | {"chat": {"user": "question", "generation_prompt": prompt}})
        assert asked.tokens()[0] == ids_of(smol, chat("Why?"), add_generation_prompt=expected)


def test_a_templates_date_is_fixed_and_its_options_are_passed(planned, save):
    template = (
        "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %Y-%m-%d') }}{% endif %} {{ mood }}"
    )
    job = planned(save("a.jsonl", [{"messages": chat("a")}]), templated(template, mood="calm"))
    assert job.texts() == ["\n26 Jul 2024, 2024-07-26 calm"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (chat("bad"), "no bad words"),
        ([{"role": "user"}], "has no content"),
        ([{"speaker": "a"}], "role and content"),
    ],
)
def test_a_conversation_that_cannot_be_rendered_is_malformed(planned, refusal, save, messages, cause):
    keys = templated("{{ raise_exception('no bad words') if messages[0].content == 'bad' else 'fine' }}")
    source = save("a.jsonl", [{"messages": chat("good")}, {"messages": messages}])
    message = refusal(source, keys)
    assert "a.jsonl, line 2" in message
    assert cause in message
    assert planned(source, keys, on_bad_row="skip").counts()[0].dropped == {"malformed": 1}


def test_a_template_that_moves_the_reasoning_of_a_turn(planned, save):
    """As Qwen 3's does: earlier turns lose their reasoning, and the last one always has the tags."""
    template = (
        "{% for m in messages %}{% set parts = m.content.split('</think>') %}[{{ m.role }}]"
        "{% if loop.last %}<think>{{ parts[0].split('<think>')[-1] if parts[1:] }}</think>{% endif %}"
        "{{ parts[-1] }}[end]{% endfor %}"
    )
    chats = [chat("q", "<think>old</think>a", "q", "<think>new</think>b"), chat("q", "c")]
    source = save("a.jsonl", [{"messages": messages} for messages in chats])
    samples = planned(source, templated(template), positions="assistant").samples()
    assert [list(map(bytes, turns_of(sample))) for sample in samples] == [[b"a", b"new</think>b"], [b"c"]]
