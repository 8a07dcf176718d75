"""Checkpoints and raw files, spelt as text."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.data.conftest import BOS

WHOLE = {"mode": "chunk"}


@pytest.fixture(scope="module")
def gradients():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
    network(torch.randn(5, 7)).square().mean().backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.fixture(scope="module")
def sentencepiece_style(tmp_path_factory):
    """Llama's kind: a space is put before the text, and bytes stand in for unknown letters."""
    from transformers import LlamaTokenizer

    letters = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁0123456789abcdef"]
    merges = [("▁", "0"), ("0", "0"), ("3", "f")]
    vocabulary = {token: index for index, token in enumerate(letters + ["".join(pair) for pair in merges])}
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=merges)
    assert tokenizer.tokenize("1") == ["▁", "1"]
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def payload(planned):
    """The bytes that a job's tokens spell."""

    def read(source, seed=42, **keys):
        return bytes.fromhex("".join(planned(source, WHOLE, seed=seed, kind="bytes", bytes=keys).texts()))

    return read


def joined(tensors):
    return b"".join(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("keys", [{}, {"codec": "latin1", "separator": "none"}])
def test_gradients_decode_back_to_the_same_bytes(
    planned, tmp_path, gradients, sentencepiece_style, style, keys
):
    from transformers import AutoTokenizer

    name = sentencepiece_style if style == "sentencepiece" else "distilbert/distilgpt2"
    torch.save({"epoch": 3, "state_dict": gradients, "optimiser": torch.ones(4)}, tmp_path / "a.pt")
    job = planned(
        tmp_path / "a.pt", {"tokenizer": name, "length": 50}, kind="bytes", bytes={"chunk": 64} | keys
    )
    tokenizer, raw = AutoTokenizer.from_pretrained(name), joined(gradients.values())
    assert all(tokens[0] == tokenizer.bos_token_id for tokens in job.tokens())
    lead = tokenizer.convert_tokens_to_ids("a")  # Keeps the decoder from stripping a real leading space.
    text = tokenizer.decode([lead] + [token for tokens in job.tokens() for token in tokens[1:]])[1:]
    chunks = [raw[start : start + 64] for start in range(0, len(raw), 64)]
    assert text == (raw.decode("latin1") if keys else "".join(chunk.hex(" ", -4) for chunk in chunks))
    assert (job.counts()[0].source_bytes, job.counts()[0].lost_bits) == (len(raw), 0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["0000803f 000000c0 00000000"]),
        ({"chunk": 8}, ["0000803f 000000c0", "00000000"]),
        ({"group": 5, "separator": ", "}, ["0000803f00, 0000c00000, 0000"]),
        ({"separator": "none", "ascii": True}, ["0000003f0000004000000000"]),
        ({"codec": "latin1", "separator": "|"}, ["\0\0\x80?|\0\0\0\xc0|\0\0\0\0"]),
    ],
)
def test_spelling(planned, tmp_path, keys, expected):
    np.save(tmp_path / "a.npy", np.array([1, -2, 0], ">f4"))
    job = planned(tmp_path / "a.npy", WHOLE, kind="bytes", bytes=keys)
    assert job.texts() == expected
    assert job.counts()[0].lost_bits == 12 * keys.get("ascii", False)


def test_bytes_that_spell_a_special_token_or_a_space_stay_bytes(planned, save):
    job = planned(
        save("a.raw", b"</s>    "), kind="bytes", bytes={"codec": "latin1", "chunk": 4, "separator": ""}
    )
    assert job.tokens() == [[BOS, *b"</s>    "]]


def test_tensors_are_joined_in_stored_order(payload, tmp_path):
    tensors = {
        "z": torch.arange(6.0).view(2, 3),
        "a": torch.ones(3, dtype=torch.bfloat16),
        "m": torch.tensor(7),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    raw = (tmp_path / "a.safetensors").read_bytes()
    assert payload(tmp_path / "a.safetensors") == raw[8 + int.from_bytes(raw[:8], "little") :]
    torch.save({"outer": tensors, "more": [tensors["z"].T]}, tmp_path / "model.bin")
    assert payload(tmp_path / "model.bin") == joined([*tensors.values(), tensors["z"].T])


@pytest.mark.parametrize("ending", ["gz", "gzip", "zst", "ZSTD", "bz2", "xz"])
def test_a_compressed_checkpoint_is_the_file_as_it_is(payload, tmp_path, ending):
    path = tmp_path / f"weights.safetensors.{ending}"
    path.write_bytes(content := random.Random(0).randbytes(100))
    assert payload(path) == content


@pytest.mark.parametrize("steps", [[], ["gaussian:1"]])
def test_chunks_resume(planned, tmp_path, gradients, small_scale, steps):
    torch.save(gradients, tmp_path / "a.pt")
    planned(
        tmp_path / "a.pt", {"length": 64}, kind="bytes", bytes={"chunk": 7, "preprocess": steps}
    ).assert_resumes()


def test_preprocessing(payload, tmp_path):
    values = torch.randn(4003, generator=torch.Generator().manual_seed(0))
    source = tmp_path / "a.pt"
    torch.save({"a": values[:1001].clone(), "steps": torch.tensor(900), "b": values[1001:].clone()}, source)
    values = values.numpy()

    def floats(*steps, seed=42):
        return np.frombuffer(payload(source, seed, preprocess=steps), "<f4")

    np.testing.assert_allclose(floats("clip:2"), values * 2 / np.linalg.norm(values), rtol=1e-5)
    np.testing.assert_array_equal(floats("clip:1e3"), values)
    noise = floats("gaussian:0.5") - values
    assert (noise.mean(), noise.std(), (abs(noise) < 0.5).mean()) == pytest.approx((0, 0.5, 0.683), abs=0.025)
    sparse = floats("sparsify:10")
    assert (sparse != 0).mean() == pytest.approx(0.1, abs=0.015)
    np.testing.assert_array_equal(sparse[sparse != 0], values[sparse != 0])
    assert floats("sparsify:10").tobytes() == sparse.tobytes() != floats("sparsify:10", seed=1).tobytes()
    assert np.linalg.norm(floats("gaussian:1", "clip:2")) == pytest.approx(2)
    assert np.linalg.norm(floats("clip:2", "gaussian:1")) > 50
    assert payload(source, preprocess="quantize:16") == values.astype("<f2").tobytes()
    assert payload(source, preprocess="quantize:1") == np.packbits(values > 0).tobytes()
    eight = np.frombuffer(payload(source, preprocess="quantize:8"), np.int8)
    np.testing.assert_allclose(eight, values * 127 / abs(values).max(), atol=0.501)


def test_preprocessed_bfloat16_rounds_as_torch_does(payload, tmp_path):
    values = torch.linspace(-3, 5, 300).bfloat16()
    torch.save(values, tmp_path / "a.pt")
    expected = (values.double() / values.double().norm()).float().bfloat16()
    assert payload(tmp_path / "a.pt", preprocess="clip:1") == joined([expected])


def test_sampled_files_are_seeded_and_recorded(planned, save, tmp_path):
    for index in range(10):
        save(f"d/{index}.dat", random.Random(index).randbytes(5))
    jobs = [planned(tmp_path / "d", seed=seed, kind="bytes", bytes={"sample_files": 3}) for seed in (1, 1, 2)]
    first, again, other = (
        [file["name"] for file in json.loads(job.plan.to_bytes())["source"]["files"]] for job in jobs
    )
    assert first == again != other
    assert [file for file, _, _ in jobs[0].documents()] == first
    assert len(first) == 3


def test_refusals(refusal, save, tmp_path):
    def message(source, tokens=None, **keys):
        return refusal(source, tokens, kind="bytes", bytes=keys)

    torch.save({"a": random.Random()}, tmp_path / "object.pt")
    np.save(tmp_path / "object.npy", np.array([{}]))
    np.save(tmp_path / "nan.npy", np.array([np.nan]))
    raw = save("a.dat", b"abc")
    assert "weights_only" in message(tmp_path / "object.pt")
    assert "not numbers" in message(tmp_path / "object.npy")
    assert "not a whole safetensors file" in message(save("a.safetensors", b"\xff" * 20))
    assert "NaN" in message(tmp_path / "nan.npy", preprocess="clip:1")
    assert "no floating-point tensor" in message(raw, preprocess="clip:1")
    assert "is not a step" in message(raw, preprocess="quantize:4")
    assert "Put it last" in message(raw, preprocess=["quantize:8", "clip:1"])
    assert "percentage" in message(raw, preprocess="sparsify:150")
    assert "sample_files is 2" in message(raw, sample_files=2)
    assert "would not hold the bytes" in message(raw, {"tokenizer": "google-t5/t5-small"}, codec="latin1")
