"""Whole jobs on models of images, sound and proteins, against their own processor and an unbatched pass."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.dinov2 import modeling_dinov2

import distcap
from distcap.errors import DistcapError
from distcap.model.capture import hooked_model
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples, shard_bytes
from tests.support.media_models import plain_pass, save_media_family, write_clips, write_pictures
from tests.support.models import captured, job_for, token_sample, worst_error

LENGTHS = [32_000, 9_999, 32_000, 400, 9_999, 16_321]
SOUND = ("Whisper", "wav2vec2", "wav2vec2, pre-norm")


def by_hand(block, attention, out, mlp, **others):
    """Each site's module within block 1, and its side."""
    up, activation, down = mlp
    sites = {f"attn_{part}": f"{attention}.{part}_proj" for part in "qkv"}
    sites |= {"attn_z": f"{attention}.{out}<", "mlp_in": f"{up}<", "mlp_gate": up, "mlp_act": activation}
    sites |= {"mlp_hidden": f"{down}<", **others}
    sides = {site: "input" if path.endswith("<") else "output" for site, path in sites.items()}
    return {f"{site}.1": (f"{block}.1.{path.rstrip('<')}", sides[site]) for site, path in sites.items()}


def summed(attn_out, norm, mlp_out):
    return {"attn_out": attn_out, "resid_mid": f"{norm}<", "mlp_out": mlp_out}


MLP = ("mlp.fc1", "mlp.activation_fn", "mlp.fc2")
FEED = tuple(f"feed_forward.{name}" for name in ("intermediate_dense", "intermediate_act_fn", "output_dense"))
DINO = by_hand("encoder.layer", "attention", "o_proj", MLP, **summed("layer_scale1", "norm2", "layer_scale2"))
if hasattr(modeling_dinov2, "Dinov2SelfAttention"):  # As older transformers name its parts.
    for name in ("query", "key", "value"):
        DINO[f"attn_{name[0]}.1"] = (f"encoder.layer.1.attention.attention.{name}", "output")
    DINO["attn_z.1"] = ("encoder.layer.1.attention.output.dense", "input")
    DINO["mlp_act.1"] = ("encoder.layer.1.mlp.activation", "output")
TOWER = by_hand(
    *("vision_model.encoder.layers", "self_attn", "out_proj", MLP),
    **summed("self_attn.out_proj", "layer_norm2", "mlp.fc2"),
)
SITES = {
    "ViT": by_hand(
        "layers", "attention", "o_proj", MLP, **summed("attention.o_proj", "layernorm_after", "mlp.fc2")
    ),
    "DINOv2": DINO | {"final_norm": ("layernorm", "output")},
    "DINOv2 with registers": DINO,
    "CLIP": TOWER,
    "SigLIP": TOWER | {"final_norm": ("vision_model.post_layernorm", "output")},
    "Whisper": by_hand(
        *("encoder.layers", "self_attn", "out_proj", ("fc1", "activation_fn", "fc2")),
        **summed("self_attn.out_proj", "final_layer_norm", "fc2"),
    ),
    "wav2vec2": by_hand("encoder.layers", "attention", "out_proj", FEED),
    "wav2vec2, pre-norm": by_hand(
        *("encoder.layers", "attention", "out_proj", FEED),
        **summed("attention.out_proj", "final_layer_norm", FEED[2]),
    ),
}


class Jobs:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        self.images = write_pictures(folder / "images", 5)
        self.clips = write_clips(folder / "clips", LENGTHS)
        self.saved = functools.cache(lambda name: save_media_family(name, folder / name))

    def items(self, name):
        return self.clips if name in SOUND else self.images

    def settings(self, name, hooks, run=None, model=None, **capture):
        self.saved(name)
        return {
            "output": self.folder / f"out-{next(self._numbers)}",
            "model": {"name": str(self.folder / name), **(model or {})},
            "data": {"source": self.folder / ("clips" if name in SOUND else "images"), "shuffle": False},
            "capture": {"hooks": hooks, **capture},
            "run": {"threads": 1, **(run or {})},
        }

    def run(self, *arguments, **options):
        distcap.run(settings := self.settings(*arguments, **options))
        return settings["output"]

    def plain(self, name, taps=()):
        return [plain_pass(*self.saved(name), item, list(taps)) for item in self.items(name)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("media"))


@pytest.fixture
def loaded(monkeypatch):
    """The names of the weights that a job loads."""
    names, load = [], hooked_model.load_model

    def recording(*arguments):
        model = load(*arguments)
        names.extend(dict(model.named_parameters()))
        return model

    monkeypatch.setattr(hooked_model, "load_model", recording)
    return names


@pytest.mark.parametrize("name", SITES)
def test_each_site_equals_a_plain_pass_and_nothing_later_is_loaded(jobs, name, loaded, caplog):
    sites = SITES[name]
    samples = read_samples(jobs.run(name, ["resid_pre.1", "resid_post.1", *sites]))
    assert not warnings_in(caplog)
    for sample, (states, tensors) in zip(samples, jobs.plain(name, sites.values()), strict=True):
        expected = dict(zip(sites, tensors, strict=True)) | {
            "resid_pre.1": states[1],
            "resid_post.1": states[2],
        }
        for site, rows in expected.items():
            assert worst_error(sample[f"{site}.npy"], rows) < 1e-4, site
    unwanted = (
        "text_model",
        "decoder",
        "pooler",
        "head",
        *(() if "final_norm" in sites else ("layers.2", "layer.2")),
    )
    assert loaded and not [
        key for key in loaded if any(part in key for part in unwanted if "conv_" not in key)
    ]


def grid_of(output, hook):
    grid = read_manifest(output)["hooks"][hook]["geometry"]["grid"]
    return grid and tuple(grid)


def warnings_in(caplog):
    return [
        r.getMessage() for r in caplog.records if r.name.startswith("distcap") and r.levelname == "WARNING"
    ]


def frames(name, samples):
    """Those that are not padding, by the model's own arithmetic."""
    if name == "Whisper":
        return -(-samples // 320)
    config = transformers.Wav2Vec2Config()
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        samples = (samples - kernel) // stride + 1
    return samples


@pytest.mark.parametrize(
    ("name", "special", "grid"),
    [("DINOv2 with registers", 5, (3, 5)), ("CLIP", 1, (4, 4)), ("SigLIP", 0, (4, 4))]
    + [(name, 0, None) for name in SOUND[:2]],
)
def test_positions_and_pools_know_class_tokens_registers_and_padding(jobs, name, special, grid):
    choices = {
        "content": {"positions": "content"},
        "opening": {"positions": "first"},
        "closing": {"positions": -1},
        "tail": {"positions": "-3:"},
        "average": {"positions": "mean"},
        "peak": {"positions": "content", "pool": "max"},
    }
    output = jobs.run(
        name,
        [{"site": "resid_post.0", "name": key, **how} for key, how in choices.items()] + ["resid_post.0"],
    )
    acts, contents = distcap.load(output), []
    assert grid_of(output, "content") == grid
    for sample, item, (states, _) in zip(
        read_samples(output), jobs.items(name), jobs.plain(name), strict=True
    ):
        real = states[1][: frames(name, len(item))] if name in SOUND else states[1]
        contents.append(content := real[special:])
        expected = {"content": content, "opening": real[:1], "closing": real[-1:], "tail": real[-3:]}
        expected |= {"average": content.mean(0, keepdims=True), "peak": content.max(0, keepdims=True)}
        for key, rows in expected.items():
            assert worst_error(sample[f"{key}.npy"], rows) < 1e-4, key
        assert sample["content.positions.npy"].tolist() == list(range(special, len(real)))
    content = np.concatenate(contents)
    assert worst_error(acts.arrays("resid_post.0", skip_special=True), content) < 1e-4
    np.testing.assert_allclose(acts.stats("resid_post.0", skip_special=True).mean, content.mean(0), atol=1e-4)
    if name == "Whisper":
        assert len(contents[0]) == 100


@pytest.mark.parametrize(
    ("name", "maps"),
    [
        ("ResNet", {"encoder.stages.0": (8, 8), "encoder.stages.1.layers.1": (4, 4), "pooler": None}),
        (
            "ConvNeXt",
            {
                "encoder.stages.0": (8, 8),
                "encoder.stages.0.layers.0.layernorm": (8, 8),
                "encoder.stages.1": (4, 4),
            },
        ),
        ("Swin", {"encoder.layers.0.blocks.1": (8, 8), "encoder.layers.1": (4, 4), "layernorm": (4, 4)}),
        ("DINOv2", {"embeddings.patch_embeddings.projection": (3, 5), "embeddings.patch_embeddings": (3, 5)}),
        ("Whisper", {"encoder.conv1": None}),
        (
            "wav2vec2, pre-norm",
            {"feature_extractor.conv_layers.2": None, "feature_extractor.conv_layers.6": None},
        ),
    ],
)
def test_a_module_gives_a_row_for_each_place_of_its_map(jobs, name, maps):
    output = jobs.run(name, [{"module": path} for path in maps])
    assert {path: grid_of(output, path) for path in maps} == maps
    plain = jobs.plain(name, [(path, "output") for path in maps])
    for sample, (_, tensors) in zip(read_samples(output), plain, strict=True):
        for path, tensor in zip(maps, tensors, strict=True):
            channels_last = name == "Swin" or path.endswith(("layernorm", "patch_embeddings"))
            rows = (
                tensor.reshape(-1, tensor.shape[-1]) if channels_last else tensor.reshape(len(tensor), -1).T
            )
            np.testing.assert_allclose(sample[f"{path}.npy"], rows, atol=2e-4)


@pytest.mark.parametrize("name", ["CLIP", "Whisper", "wav2vec2"])
def test_a_layer_at_a_time_gives_the_same_bytes(jobs, name):
    ways = ({"layerwise": layerwise} for layerwise in (False, True))
    resident, layerwise = (
        shard_bytes(jobs.run(name, "resid_post.*", run, positions="content")) for run in ways
    )
    assert resident == layerwise


@pytest.mark.parametrize(
    ("name", "hooks", "options", "message"),
    [
        ("ResNet", "resid_post.0", {}, "no list of blocks"),
        ("Swin", "resid_post.0", {}, "no list of blocks"),
        ("ResNet", [{"module": "pooler"}], {"run": {"layerwise": True}}, "runs no transformer block"),
        ("CLIP", "final_norm", {}, "class token alone.*vision_model.post_layernorm"),
        ("CLIP", [{"module": "text_model.encoder.layers.0"}], {}, "never"),
        ("ViT", "resid_post.0", {"positions": 17}, "17 positions"),
        ("ViT", "resid_post.0", {"positions": "user"}, "user"),
        ("ViT", "resid_post.0", {"mask": "content"}, "capture.mask"),
        ("wav2vec2", "resid_post.0", {"positions": 500}, "every clip is too short"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(jobs, name, hooks, options, message):
    with pytest.raises(DistcapError, match=message):
        jobs.run(name, hooks, **options)


class Doubling(torch.nn.Module):
    def forward(self, rows):
        return 2 * rows


@pytest.mark.parametrize(("name", "special"), [("DINOv2 with registers", 5), ("Whisper", 0)])
def test_a_splice_spares_special_rows_and_an_edit_takes_its_positions(jobs, name, special):
    splice = {"site": "resid_post.0", "loader": f"{__name__}:Doubling"}
    edits = [{"site": "resid_post.0", "zero": True, "positions": -1}]
    output = jobs.run(name, "resid_pre.1", model={"splice": splice, "edits": edits})
    for sample, item, (states, _) in zip(
        read_samples(output), jobs.items(name), jobs.plain(name), strict=True
    ):
        expected, end = states[1].copy(), frames(name, len(item)) if name in SOUND else len(states[1])
        expected[special:end] *= 2
        expected[end - 1] = 0
        np.testing.assert_allclose(sample["resid_pre.1.npy"], expected, atol=1e-4)


def test_waveforms_are_cast_to_the_models_dtype(jobs):
    name = "wav2vec2, pre-norm"
    acts = distcap.load(jobs.run(name, "resid_post.0", model={"dtype": "bfloat16"}, positions="mean"))
    expected = np.stack([states[1].mean(0) for states, _ in jobs.plain(name)])
    assert worst_error(acts.arrays("resid_post.0"), expected) < 0.1


def test_images_that_leave_their_processor_in_unlike_shapes_are_refused(jobs, tmp_path):
    jobs.saved("DINOv2")[0].save_pretrained(tmp_path)
    transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False).save_pretrained(
        tmp_path
    )
    with pytest.raises(DistcapError, match="one size"):
        distcap.run(jobs.settings("DINOv2", "resid_post.0") | {"model": {"name": str(tmp_path)}})


def test_first_warns_where_there_is_no_class_token(jobs, caplog):
    jobs.run("SigLIP", "resid_post.0", positions="first")
    assert "no class token" in caplog.text


def test_a_clip_that_is_too_short_for_an_index_is_dropped_and_counted(jobs):
    output = jobs.run("wav2vec2", "resid_post.0", positions=40)
    assert [sample["json"]["docs"][0]["file"] for sample in read_samples(output)] == [
        "0.wav",
        "2.wav",
        "5.wav",
    ]
    assert read_manifest(output)["dropped"]["no_positions"] == 3


@pytest.mark.parametrize(("name", "path"), [("Whisper", "encoder.layers.1"), ("ResNet", "encoder.stages.0")])
def test_arrays_still_go_in_as_they_are_and_rows_follow_the_last_axis(jobs, name, path, tmp_path):
    _, processor = jobs.saved(name)
    inputs = processor(
        jobs.items(name)[:2], return_tensors="np", **({"sampling_rate": 16_000} if name in SOUND else {})
    )
    np.save(tmp_path / "inputs.npy", inputs[processor.model_input_names[0]])
    settings = jobs.settings(name, [{"module": path}])
    distcap.run(settings | {"data": {"source": tmp_path / "inputs.npy", "kind": "arrays", "shuffle": False}})
    plain = jobs.plain(name, [(path, "output")])[:2]
    for sample, (_, [tensor]) in zip(read_samples(settings["output"]), plain, strict=True):
        np.testing.assert_allclose(sample[f"{path}.npy"], tensor.reshape(-1, tensor.shape[-1]), atol=1e-4)


def test_sites_lists_the_tower_that_runs(jobs):
    for name in ("CLIP", "ResNet"):
        jobs.saved(name)
    clip, resnet = (commands.distcap("sites", str(jobs.folder / name)).stdout for name in ("CLIP", "ResNet"))
    assert "resid_post 0-2 24 vision_model.encoder.layers.* output" in " ".join(clip.split())
    assert "text_model" not in clip
    assert "no sites" in resnet and "encoder.stages.2 ResNetStage 12 20" in " ".join(resnet.split())


@torch.no_grad()
def test_proteins_of_unlike_length_share_a_batch(jobs):
    model = jobs.saved("ESM-2")[0].esm
    samples = [token_sample(length, length) for length in (30, 29, 30, 4)]
    for sample in samples:
        sample.input[:] = sample.input % 20 + 4
    sites = ["resid_pre.1", "attn_out.1", "resid_mid.1", "mlp_out.1", "resid_post.1", "final_norm"]
    for sample, rows in zip(samples, captured(job_for(jobs.folder / "ESM-2", sites), samples), strict=True):
        plain = model(torch.tensor(sample.input).long()[None], output_hidden_states=True)
        before, after = (state[0] for state in plain.hidden_states[1:3])
        assert worst_error(rows["resid_post.1"], after) < 1e-4
        assert worst_error(rows["final_norm"], plain.last_hidden_state[0]) < 1e-4
        assert worst_error(rows["resid_mid.1"] - rows["attn_out.1"], before) < 1e-4
        assert worst_error(rows["resid_mid.1"] + rows["mlp_out.1"], after) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hook", "layer", "counts"),
    [
        ("facebook/dinov2-small", "resid_post.5", 6, [256] * 3),
        ("google/vit-base-patch16-224", "resid_post.1", 2, [196] * 3),
        ("microsoft/resnet-50", {"module": "encoder.stages.1"}, 2, [28 * 28] * 3),
        ("openai/whisper-tiny", "resid_post.1", 2, [100, 32, 100]),
        ("facebook/wav2vec2-base-960h", "resid_post.2", 3, [99, 30, 99]),
    ],
)
def test_pretrained_models_equal_their_own_processor_and_plain_pass(
    tmp_path, name, hook, layer, counts, caplog
):
    is_sound = counts[0] != counts[1]
    source = tmp_path / "source"
    items = write_clips(source, LENGTHS[:3]) if is_sound else write_pictures(source, 3)
    data, capture = {"source": source, "shuffle": False}, {"hooks": [hook], "positions": "content"}
    distcap.run({"output": tmp_path / "out", "model": {"name": name}, "data": data, "capture": capture})
    assert not warnings_in(caplog)
    model = transformers.AutoModel.from_pretrained(name)
    auto = transformers.AutoFeatureExtractor if is_sound else AutoImageProcessor
    processor, key = auto.from_pretrained(name), hook if isinstance(hook, str) else hook["module"]
    for sample, item, count in zip(read_samples(tmp_path / "out"), items, counts, strict=True):
        state = plain_pass(model, processor, item)[0][layer]
        rows = state.reshape(len(state), -1).T if state.ndim == 3 else state
        assert worst_error(sample[f"{key}.npy"], rows[:count] if is_sound else rows[-count:]) < 1e-3
