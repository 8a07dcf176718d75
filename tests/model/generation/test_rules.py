"""Sampling, endings and batches, without a model."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from distcap.format.plan.model_plan import Decoding
from distcap.job.keys.generation import GenerationKeys
from distcap.model.generation.batching import Capacity, prompt_batches
from distcap.model.generation.endings import Endings
from distcap.model.generation.sampling import Sampler

PLAIN = Decoding(end_ids=[], repetition_penalty=1, suppressed_ids=[])


def draws(logits, count, step=0, **keys):
    sampler, rows = Sampler(GenerationKeys(**keys), PLAIN, 0), logits.repeat(count, 1)
    return sampler.choose(rows, torch.empty(0), [f"key-{number}" for number in range(count)], step)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (2.0, 0.7)])
def test_draws_follow_the_distribution_that_transformers_samples_from(temperature, top_p):
    logits, count = 1.5 * torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 4000
    expected = transformers.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(1)[0]
    found = draws(logits, count, temperature=temperature, top_p=top_p).bincount(minlength=23) / count
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_nucleus_may_hold_most_of_a_large_vocabulary():
    logits = torch.linspace(0, -0.1, 2000)[None]
    kept = transformers.TopPLogitsWarper(0.6)(None, logits).isfinite().sum()
    assert 0.98 * kept < draws(logits, 500, temperature=1, top_p=0.6).max() < kept


def test_rounding_seldom_changes_a_draw_and_the_step_does():
    logits, noise = torch.randn(2, 1, 5000, generator=torch.Generator().manual_seed(0))
    drawn = draws(logits, 200, temperature=1)
    assert (draws(logits + 1e-3 * noise, 200, temperature=1) != drawn).sum() <= 2
    assert (draws(logits, 200, step=1, temperature=1) == drawn).sum() <= 2


def test_a_vanishing_temperature_is_greedy():
    assert draws(torch.tensor([[1.0, 30.0, -4.0]]), 9, temperature=1e-60).tolist() == [1] * 9


def test_a_response_keeps_its_first_space_under_sentencepiece():
    pieces, decoder = ["▁Say", "▁hello", "▁now"], tokenizers.decoders.Metaspace()
    endings = Endings([], [" hello"], lambda ids: decoder.decode([pieces[index] for index in ids]))
    assert endings.finish([0, 1], 1, 9) == "stop"
    assert endings.text([0, 2], 1, "length") == " now"


@given(
    st.text("aé😀", max_size=4),
    st.text("aé😀", min_size=1, max_size=12),
    st.text("aé😀", min_size=1, max_size=3),
)
def test_a_stop_string_is_found_across_tokens_and_never_in_the_prompt(prompt, response, stop):
    endings = Endings([], [stop], lambda ids: bytes(ids).decode(errors="replace"))
    start, tokens = len(prompt.encode()), list((prompt + response).encode())
    ends = range(start + 1, len(tokens) + 1)
    end = next(end for end in ends if endings.finish(tokens[:end], start, len(tokens)))
    before, found, _ = response.partition(stop)
    assert end == start + len((before + found).encode())
    assert endings.text(tokens[:end], start, "stop" if found else "length") == before


@given(
    st.lists(st.integers(1, 90)), st.integers(1, 9), st.integers(1, 400), st.booleans(), st.integers(0, 60)
)
def test_batches_cover_each_prompt_once_within_their_capacity(prompts, sequences, tokens, pads, beyond):
    batches = list(prompt_batches(prompts, 5, Capacity(sequences, tokens, pads, beyond)))
    assert sorted(index for batch in batches for index in batch) == list(range(len(prompts)))
    for lengths in (np.take(prompts, batch) + 5 for batch in batches if len(batch) > 1):
        assert len(lengths) <= sequences
        assert len(lengths) * lengths.max() <= tokens
        assert pads or len(set(lengths)) == 1
        assert not 0 < beyond < lengths.max()


def as_sentencepiece(ids):
    """One broken character turns a whole run of byte tokens into U+FFFD."""
    return tokenizers.decoders.ByteFallback().decode([f"<0x{byte:02X}>" for byte in ids])


@pytest.mark.parametrize("prompt", ["a", "龘龘", "😀😀é"])
@pytest.mark.parametrize("words", ["龘", "龘龘龘龘", "😀😀😀é"])
def test_characters_spelt_in_bytes_keep_their_text_and_do_not_hide_a_stop_string(prompt, words):
    endings = Endings([], ["\n"], as_sentencepiece)
    start, tokens = len(prompt.encode()), list(f"{prompt}{words}\n".encode())
    found = [endings.finish(tokens[:end], start, 99) for end in range(start + 1, len(tokens) + 1)]
    assert found == [None] * len(words.encode()) + ["stop"]
    assert endings.text(tokens, start, "stop") == words
