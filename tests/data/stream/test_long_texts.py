"""A long document is tokenised in windows, and gives the tokens of the whole."""

import random

import pytest
import tokenizers

from distcap.data.stream.tokens import long_texts, tokenising
from tests.data.stream.test_chat_fitting import each
from tests.data.stream.test_chats import chat
from tests.support.jobs import WORDS

RUNS = ["a", " ", "\n", "=", "7", "0123456789", "ACGT", "四角い", "🙂", "e\u0301", " \n", "<|endoftext|>"]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "_WINDOW", 2000)
    monkeypatch.setattr(long_texts, "_OVERLAP", 400)
    monkeypatch.setattr(long_texts, "_LONGEST_TOKEN", 32)
    monkeypatch.setattr(tokenising, "LONG_TEXT", 4000)


def mixed_text(seed):
    """Prose, with runs of one thing, of which some are longer than a window."""
    rng = random.Random(seed)
    prose = (" ".join(rng.choices(WORDS, k=rng.randint(1, 300))) for _ in RUNS)
    return "".join(
        next(prose) + run * (rng.choice([30, 700, 3000]) // len(run)) for run in rng.sample(RUNS, len(RUNS))
    )


def one_word_tokenizer():
    """As Llama 2's: a space before the text, and no splitting into words."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=200, max_token_length=12, show_progress=False)
    tokenizer.train_from_iterator([mixed_text(0)], trainer)
    return tokenizer


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        None,
    ],
)
def test_windows_give_the_tokens_of_the_whole_text(name):
    from huggingface_hub import hf_hub_download

    load = tokenizers.Tokenizer.from_file
    tokenizer = load(hf_hub_download(name, "tokenizer.json")) if name else one_word_tokenizer()

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    for text in map(mixed_text, range(3)):
        windows = list(long_texts.windows(text, encode, "a.txt"))
        assert [token for w in windows for token in w.ids[w.first : w.stop]] == encode(text)
        assert max(w.end - w.start for w in windows) <= 8000 < len(text)


def test_a_text_that_cannot_be_split_is_named(monkeypatch, caplog):
    monkeypatch.setattr(long_texts, "_COSTLY_WINDOW", 8000)
    (window,) = long_texts.windows("a" * 9000, lambda text: [len(text)], "a.txt, line 3")
    assert window.ids == [9000]
    assert "a.txt, line 3: a long stretch" in caplog.text


def test_long_texts_keep_their_place_among_short_ones(planned, save):
    texts = ["a", "é words " * 900, "b"]
    assert planned(save("a.jsonl", texts)).texts() == texts


@pytest.mark.parametrize("reply", ["{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"])
def test_a_long_chat_has_its_assistants_positions(planned, save, reply):
    keys = each("{% if m.role == 'user' %}<{{ m.content }}>{% else %}" + reply + "{% endif %}")
    source = save("a.jsonl", [chat("é why " * 500, "é so " * 700, "and? " * 300, "end")])
    (sample,) = planned(source, keys | {"length": 20_000}, positions="assistant").samples()
    assert bytes(sample.input[sample.positions].tolist()).decode() == "é so " * 700 + "end"
