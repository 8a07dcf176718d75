"""`response`, `prompt` and `user`, on templates of the usual styles. A token here is a byte."""

import itertools

import pytest
import transformers

from tests.data.conftest import save_byte_tokenizer

SPECIAL = ["<start>", "<end>", "<call>", "<stop>", "<tool>", "<user>"]
PROMPT = "{% if add_generation_prompt %}<start>assistant:OPENING{% endif %}"
CALLS = "{% for call in m.tool_calls or [] %}<run {{ call.function.name }}>{% endfor %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
# As reasoning models do, it keeps only the last turn's thoughts.
FORGETTING = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"


def turns(
    words="{{ m.content }}",
    end="<end>",
    opening="",
    after="",
    before="<start>{{ m.role }}:",
    gap="{{ '\\n' }}",
):
    body = before + THOUGHT + words + CALLS + end + gap
    return "{% for m in messages %}" + body + "{% endfor %}" + PROMPT.replace("OPENING", opening) + after


def marked(inner):
    return (
        "{% if m.role == 'assistant' %}{% generation %}"
        + inner
        + "{% endgeneration %}{% else %}"
        + inner
        + "{% endif %}"
    )


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


CALL = [{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]
PLAIN = [
    said("system", "Be brief."),
    said("user", "assistant:"),
    said("assistant", "Oui 🙂"),
    said("user", "Oui"),
    said("assistant", "<end>?"),
]
THINKING = [
    said("user", "a"),
    said("assistant", "<think>x</think>b"),
    said("user", "c"),
    said("assistant", "<think>y</think>d"),
]
CALLING = [
    said("user", "a"),
    {"role": "assistant", "tool_calls": CALL},
    said("tool", "2"),
    said("assistant", "b", reasoning_content="x", tool_calls=CALL),
]
ENDED = ["Oui 🙂<end>", "<end>?<end>"]
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% else %}[I] {{ 'Be brief. ' if loop.revindex < 3 }}{{ m.content }} [/I]{% endif %}{% endfor %}"
)
CASES = {
    "no marks": (turns(), PLAIN, ENDED),
    "marks without the end": (turns(marked("{{ m.content }}")), PLAIN, ENDED),
    "marks around the header": (
        turns(marked("<start>{{ m.role }}:{{ m.content }}"), before=""),
        PLAIN,
        ENDED,
    ),
    "a closing token": (turns(after="{% if not add_generation_prompt %}</s>{% endif %}"), PLAIN, ENDED),
    "no generation prompt": (turns().replace(PROMPT.replace("OPENING", ""), ""), PLAIN, ENDED),
    "no end": (turns(end="", before="{{ m.role }}:").replace("<start>", ""), PLAIN, ["Oui 🙂", "<end>?"]),
    "the next header ends it": (
        turns(
            end="",
            before="{{ '<start>assistant:' if m.role == 'assistant' else '<' + m.role + '>' }}",
            gap="",
        ),
        CALLING[:3] + PLAIN[2:],
        ["<run add><tool>", "Oui 🙂<user>", "<end>?"],
    ),
    "a moving system prompt": (BRACKETS, PLAIN[1:], [" Oui 🙂</s>", " <end>?</s>"]),
    "reasoning": (turns(), THINKING, ["<think>x</think>b<end>", "<think>y</think>d<end>"]),
    "forgotten reasoning": (turns(FORGETTING), THINKING, ["b<end>", "<think>y</think>d<end>"]),
    "a prompt that opens it": (turns(FORGETTING, opening="<think>"), THINKING, ["b<end>", "y</think>d<end>"]),
    "calls": (turns(), CALLING, ["<run add><end>", "<think>x</think>b<run add><end>"]),
    "calls after such a prompt": (
        turns(opening="<think>"),
        CALLING,
        ["<run add><end>", "x</think>b<run add><end>"],
    ),
    "calls with an end of their own": (
        turns(
            "{{ m.content }}{{ '<end>' if m.content and m.tool_calls }}",
            "{{ '<call>' if m.tool_calls else '<end>' }}",
        ),
        CALLING,
        ["<run add><call>", "<think>x</think>b<end><run add><call>"],
    ),
    "a last end of its own": (
        turns(end="{{ '<stop>' if loop.last and m.role == 'assistant' else '<end>' }}"),
        CALLING,
        ["<run add><end>", "<think>x</think>b<run add><stop>"],
    ),
    "two turns in a row": (
        turns(),
        [*PLAIN[:3], said("assistant", ""), PLAIN[-1]],
        [ENDED[0], "<end>", ENDED[1]],
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = save_byte_tokenizer(tmp_path_factory.mktemp("turns"), extra_special_tokens=SPECIAL)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def stretches(planned, save, tokenizer):
    """The text of each run of chosen tokens."""

    def find(template, messages, positions, name=None):
        chat = {"kwargs": {"chat_template": template}} if template else {}
        tokens = {"tokenizer": name or tokenizer.name_or_path, "chat": chat}
        (sample,) = planned(save("a.jsonl", [{"messages": messages}]), tokens, positions).samples()
        decode = (transformers.AutoTokenizer.from_pretrained(name) if name else tokenizer).decode
        runs = itertools.groupby(enumerate(sample.positions), lambda pair: pair[1] - pair[0])
        return [decode([sample.input[position] for _, position in run]) for _, run in runs]

    return find


@pytest.mark.parametrize("case", CASES)
def test_a_response_is_what_the_model_would_have_had_to_write(stretches, case):
    template, messages, expected = CASES[case]
    assert stretches(template, messages, "response") == expected


def test_the_prompt_is_the_rest_and_the_user_has_only_words(stretches):
    assert stretches(turns(), PLAIN, "user") == ["assistant:", "Oui"]
    assert stretches(turns(), THINKING, "prompt") == [
        "<start>user:a<end>\n<start>assistant:",
        "\n<start>user:c<end>\n<start>assistant:",
        "\n",
    ]
    assert stretches(turns(), THINKING[:1], "prompt") == ["<start>user:a<end>\n<start>assistant:"]


@pytest.mark.parametrize("positions", ["response", "prompt", "user"])
def test_turns_need_a_chat(refusal, save, positions):
    assert f"capture.positions={positions} is for chats" in refusal(save("a.jsonl", ["a"]), {}, positions)


@pytest.mark.slow
def test_a_real_template(stretches):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert stretches(None, PLAIN, "response", name) == ["Oui 🙂<|im_end|>", "<end>?<|im_end|>"]
    assert stretches(None, PLAIN, "user", name) == ["assistant:", "Oui"]
