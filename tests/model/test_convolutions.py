"""A 16-bit convolution that the CPU's library gets wrong stops the job."""

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import distcap
from tests.support.media_models import plain_pass, save_media_family, write_clips, write_pictures


class WrongInBfloat16(TorchFunctionMode):
    """Stands in for such a library on any CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        found = func(*args, **(kwargs or {}))
        is_hit = func in (torch.conv1d, torch.conv2d) and found.is_cpu and found.dtype == torch.bfloat16
        return found.flip(1) if is_hit else found


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_wrong_convolution_is_refused_before_any_shard(tmp_path, layerwise):
    save_media_family("ViT", tmp_path / "vit")
    write_pictures(tmp_path / "images", 3)
    job = {
        "output": tmp_path / "out",
        "model": {"name": str(tmp_path / "vit"), "dtype": "bfloat16"},
        "data": {"source": tmp_path / "images"},
        "capture": {"hooks": "resid_post.1"},
        "run": {"layerwise": layerwise},
    }
    with WrongInBfloat16(), pytest.raises(distcap.DistcapError, match=r"conv2d .*model\.dtype=float32"):
        distcap.run(job)
    assert not list(tmp_path.glob("out/shards/*"))
    assert distcap.run(job)


def test_a_language_models_convolution_is_checked_too(tiny_model):
    config = transformers.MambaConfig(vocab_size=1000, hidden_size=16, state_size=4, num_hidden_layers=2)
    model = transformers.MambaForCausalLM(config).bfloat16()
    with WrongInBfloat16(), pytest.raises(distcap.DistcapError, match="conv1d"):
        distcap.capture(model, ["one two three"], "resid_post.1", tokenizer=str(tiny_model))


def test_the_shape_that_fails_on_amx_is_refused_or_right(tmp_path):
    small, processor = save_media_family("wav2vec2, pre-norm", tmp_path / "model")
    small.config.num_conv_pos_embeddings = 8
    model = transformers.Wav2Vec2Model(small.config).eval()
    [clip] = write_clips(tmp_path / "clips", [32_000])
    states, _ = plain_pass(model, processor, clip, [])
    try:
        acts = distcap.capture(model.bfloat16(), tmp_path / "clips", "resid_post.0", tokenizer=processor)
    except distcap.DistcapError as error:
        assert "conv1d" in str(error)
    else:
        # Over all rows: rounding alone puts one row of the plain model 12% off, and the whole 2%.
        assert np.linalg.norm(acts.arrays("resid_post.0") - states[1]) < 0.05 * np.linalg.norm(states[1])
