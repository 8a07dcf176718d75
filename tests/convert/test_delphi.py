"""The delphi export, read with stock safetensors. tests/interop opens it with delphi itself."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from distcap.convert.export import delphi
from tests.support.commands import distcap
from tests.support.latents import LATENTS, LENGTH, tokens_and_latents


@pytest.mark.parametrize(("dtype", "uint16_end"), [("float16", 2**16), ("float32", 16)])
def test_the_files_hold_every_latent_of_the_full_sequences(
    with_latents, tmp_path, monkeypatch, dtype, uint16_end
):
    monkeypatch.setattr(delphi, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(delphi, "_UINT16_END", uint16_end)
    asked = ["--dtype", dtype] * (dtype == "float32")
    done = distcap("export", with_latents, "--format", "delphi", "--to", tmp_path, *asked)
    assert done.returncode == 0, done.stderr
    assert "shorter than 64 tokens" in done.stdout
    full = [sample for sample in tokens_and_latents(with_latents) if len(sample[0]) == LENGTH]
    tokens, expected = map(np.stack, zip(*full, strict=True))
    found, covered = np.zeros(expected.shape, dtype), []
    files = list(tmp_path.glob("latents/latents/*.safetensors"))
    for path in files:
        (start, end), arrays = map(int, path.stem.split("_")), load_file(path)
        covered += range(start, end + 1)
        sequences, positions, latents = arrays["locations"].T
        found[sequences, positions, start + latents] = arrays["activations"]
        assert arrays["activations"].dtype == dtype and arrays["activations"].all()
        np.testing.assert_array_equal(arrays["tokens"], tokens)
    np.testing.assert_array_equal(found, expected.astype(dtype))
    assert sorted(covered) == list(range(LATENTS))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and path not in files] == [
        "config.json"
    ]


def test_an_output_without_latents_is_refused(reference, tmp_path):
    done = distcap("export", reference, "--format", "delphi", "--to", tmp_path / "cache")
    assert done.returncode == 2 and "sae: PATH" in done.stderr
    assert not list(tmp_path.iterdir())
