"""Tiny random models of images, sound and proteins, each saved with its processor."""

import contextlib
import copy
import functools

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

RATE = 16_000
_BLOCKS = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4, "initializer_range": 0.2}
_DENSE = _BLOCKS | {"intermediate_size": 44}
_PATCHES = {"image_size": 32, "patch_size": 8}
_TEXT = _DENSE | {"vocab_size": 97, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TOWERS = {"vision_config": _DENSE | _PATCHES, "text_config": _TEXT}
# With a kernel of 8 over 12 channels, oneDNN's bfloat16 convolution is wrong on AMX, and the job is refused.
_WAVES = _DENSE | {"conv_dim": [12] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_WHISPER = {
    **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in (("layers", 3), ("ffn_dim", 44))},
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "d_model": 24,
    "init_std": 0.2,
    "vocab_size": 97,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "max_source_positions": 150,
    "begin_suppress_tokens": None,
}
_ESM = _DENSE | {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32, "token_dropout": True}

_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
# Not square, and not the configuration's size.
_OBLONG = "BitImageProcessorPil", {"size": {"shortest_edge": 44}, "crop_size": {"height": 24, "width": 40}}

MEDIA_FAMILIES = {
    "ViT": ("ViTForImageClassification", _DENSE | _PATCHES, "ViTImageProcessorPil", _SQUARE),
    "DINOv2": ("Dinov2Model", _BLOCKS | _PATCHES, *_OBLONG),
    "DINOv2 with registers": ("Dinov2WithRegistersModel", _BLOCKS | _PATCHES, *_OBLONG),
    "CLIP": ("CLIPModel", _TOWERS, "CLIPImageProcessorPil", _CROPPED),
    "SigLIP": ("SiglipModel", _TOWERS, "SiglipImageProcessorPil", _SQUARE),
    "Whisper": ("WhisperForConditionalGeneration", _WHISPER, "WhisperFeatureExtractor", {"chunk_length": 3}),
    "wav2vec2": ("Wav2Vec2ForCTC", _WAVES, "Wav2Vec2FeatureExtractor", {}),
    "wav2vec2, pre-norm": (
        "Wav2Vec2Model",
        _WAVES | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
        *("Wav2Vec2FeatureExtractor", {"return_attention_mask": True}),
    ),
    "ESM-2": ("EsmForMaskedLM", _ESM | {"position_embedding_type": "rotary"}, None, {}),
    "ResNet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 12, 20], "depths": [1, 2, 1], "layer_type": "basic"},
        *("ConvNextImageProcessorPil", {"size": {"shortest_edge": 32}}),
    ),
    # As many channels as rows and columns, so that shapes do not tell its axes apart.
    "ConvNeXt": (
        "ConvNextModel",
        {"hidden_sizes": [8, 12], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
        *("ConvNextImageProcessorPil", {"size": {"shortest_edge": 32}}),
    ),
    "Swin": (
        "SwinModel",
        {"image_size": 32, "embed_dim": 12, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        *("ViTImageProcessorPil", _SQUARE),
    ),
}


def save_media_family(family, folder):
    """The model and its processor."""
    name, settings, processor_name, processing = MEDIA_FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(settings))).eval()
    for key, weight in model.named_parameters():
        if weight.ndim == 1 or key.endswith(("token", "tokens")):  # Ones and zeros would hide mistakes.
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if processor_name is None:
        return model, None
    processor = getattr(transformers, processor_name)(**processing)
    processor.save_pretrained(folder)
    return model, processor


def write_pictures(folder, count):
    """PNGs of unlike sizes. Gives the images, in the order of their names."""
    folder.mkdir()
    random = np.random.default_rng(0)
    sizes = [(50 + 9 * number, 80 - 7 * number, 3) for number in range(count)]
    images = [Image.fromarray(random.integers(0, 256, size, np.uint8)) for size in sizes]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    return images


def write_clips(folder, lengths):
    """At the models' own rate and in float32, so that decoding changes nothing. Gives the waveforms."""
    folder.mkdir()
    random = np.random.default_rng(0)
    clips = [0.3 * np.sin(np.arange(n) ** 1.3 / 50) + random.normal(0, 0.05, n) for n in lengths]
    for number, clip in enumerate(clips):
        soundfile.write(folder / f"{number}.wav", clip.astype(np.float32), RATE, subtype="FLOAT")
    return [clip.astype(np.float32) for clip in clips]


@torch.no_grad()
def plain_pass(model, processor, item, taps=()):
    """For one image or clip alone: `hidden_states`, and the tensor at each tap, a module's path and side."""
    is_clip = isinstance(item, np.ndarray)
    inputs = processor(item, return_tensors="pt", **({"sampling_rate": RATE} if is_clip else {}))
    model, found = model.base_model, {}
    tower = model.encoder if model.config.model_type == "whisper" else getattr(model, "vision_model", model)

    def keep(tap, _, args, output):
        tensor = args[0] if tap[1] == "input" else output[0] if isinstance(output, tuple) else output
        found[tap] = tensor[0].clone().numpy()

    with contextlib.ExitStack() as hooks:
        for tap in taps:
            module = model.get_submodule(tap[0])
            hooks.enter_context(module.register_forward_hook(functools.partial(keep, tap)))
        states = tower(**inputs, output_hidden_states=True).hidden_states
    return [state[0].numpy() for state in states], [found[tap] for tap in taps]
