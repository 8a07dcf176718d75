"""The faster attention and rotation, where the trial or this CPU may not reach them."""

import pytest
from transformers.models.cohere import modeling_cohere
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

from distcap.model.kernels import rotary
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error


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
