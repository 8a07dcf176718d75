"""The faster attention and rotation, where the trial or this CPU may not reach them."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

from distcap.model.tuning import attention, rotary
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error


def textbook_attention(q, k, v):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1) @ v).transpose(1, 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("sequences", "length", "spread"), [(1, 1, 1), (1, 64, 1), (3, 192, 1), (2, 131, 1), (2, 128, 40)]
)
def test_bands_give_causal_attention(dtype, tolerance, key_heads, sequences, length, spread):
    generator = torch.Generator().manual_seed(length)
    q, k, v = (
        (torch.randn(sequences, length, heads, width, generator=generator) * scale).to(dtype).transpose(1, 2)
        for heads, width, scale in ((6, 16, spread), (key_heads, 16, 1), (key_heads, 16, 1))
    )
    expected, module = textbook_attention(q, k, v), torch.nn.Identity()
    found, _ = attention._banded(None, {module}, module, q, k, v)
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("broken", [False, True])
def test_convolutions_are_used_only_if_they_give_the_kernels_result(monkeypatch, broken):
    if broken:
        product = attention._grouped_product
        monkeypatch.setattr(attention, "_grouped_product", lambda *operands: product(*operands) * 1.01)
    assert attention._convolutions_work.__wrapped__() != broken


def test_only_rotations_of_two_halves_are_replaced():
    sources = modeling_llama, modeling_cohere, modeling_gptj
    assert [rotary._rotates_halves(source.apply_rotary_pos_emb) for source in sources] == [True, False, False]


@pytest.mark.parametrize("name", ["Llama", "GPT-NeoX"])
def test_fused_rotations_give_the_models_rows_and_are_taken_back(family, name):
    folder, model = family(name)
    samples, plain = [token_sample(64, number) for number in range(2)], modeling_llama.apply_rotary_pos_emb
    with started(job_for(folder, ["resid_post.1"]), samples) as (capturer, _):
        assert "fused rotations" in capturer.description
        found = members_from(capturer, samples)
    assert modeling_llama.apply_rotary_pos_emb is plain
    for sample, members in zip(samples, found, strict=True):
        expected = plain_sites(model, sample.input, 1)["resid_post.1"]
        assert worst_error(members["resid_post.1.npy"], expected) < 1e-4
