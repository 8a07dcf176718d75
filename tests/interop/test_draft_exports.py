"""The real speculators and SpecForge, in the peers' environment, make training batches of the exports."""

import os
import re
import subprocess

import pytest
import torch

from tests.support.commands import distcap
from tests.support.drafts import assert_close_in_bfloat16

pytestmark = pytest.mark.interop

SPECULATORS = """
import sys
import torch
from speculators.models.eagle3.data import shift_batch
from speculators.models.utils import resolve_target_layer_ids
from speculators.train.data import ArrowDataset, CollateFn
from speculators.train.vocab_mapping import save_token_frequency_distribution

folder, model, result = sys.argv[1:]
dataset = ArrowDataset(512, folder, on_missing="raise")
batch = CollateFn(512, 16, preprocess=shift_batch)([dataset[i] for i in range(len(dataset))])
save_token_frequency_distribution(dataset.data, result + ".frequencies")
torch.save((batch, dataset.approx_lengths, resolve_target_layer_ids(None, model)), result)
"""

SPECFORGE = """
import sys
import torch
from specforge.algorithms.eagle3.data import build_offline_normalizer, build_offline_reader
from specforge.modeling.target.target_head import TargetHead
from specforge.runtime.data_plane.feature_dataloader import FeatureDataLoader
from specforge.runtime.data_plane.feature_store import LocalFeatureStore

folder, model, result = sys.argv[1:]
loader = FeatureDataLoader(
    LocalFeatureStore("test"),
    refs=build_offline_reader(folder, run_id="test", ttt_length=7, max_len=512).read(),
    collate_fn=lambda samples: samples[0],
    per_sample_transform=build_offline_normalizer(512),
)
head = TargetHead.from_pretrained(model)
logits = lambda states: head(states.to(head.fc.weight.device)).cpu()
torch.save([dict(batch.tensors, logits=logits(batch.tensors["target"])) for batch in loader], result)
"""


def through_peer(script, format, for_drafts, folder):
    """What the export printed, and what the peer saved."""
    exported = distcap("export", for_drafts.output, "--format", format, "--to", folder / "export")
    assert exported.returncode == 0, exported.stderr
    arguments = [folder / "export", for_drafts.model, folder / "result"]
    command = [os.environ["DISTCAP_PEERS_PYTHON"], "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return exported.stdout, torch.load(folder / "result", weights_only=True)


def test_speculators_pairs_each_token_with_the_states_before_it(for_drafts, tmp_path):
    said, (batch, lengths, layers) = through_peer(SPECULATORS, "speculators", for_drafts, tmp_path)
    assert re.search(r"--target-layer-ids ([\d ]+)", said)[1].split() == list(map(str, layers))
    assert lengths == [len(plain.ids) for plain in for_drafts.samples]
    for number, plain in enumerate(for_drafts.samples):
        own = batch["document_ids"] == number
        assert batch["input_ids"][own].tolist() == plain.ids[1:]
        assert batch["loss_mask"][own].tolist() == plain.mask[1:]
        states = torch.cat([plain.states[layer] for layer in layers], dim=1)
        assert_close_in_bfloat16(batch["hidden_states"][own], states[:-1])
        assert_close_in_bfloat16(batch["verifier_last_hidden_states"][own], plain.last_block[1:])
    assert torch.load(tmp_path / "export" / "token_freq.pt") == torch.load(tmp_path / "result.frequencies")


def test_specforges_head_gives_the_models_logits(for_drafts, tmp_path):
    _, batches = through_peer(SPECFORGE, "specforge", for_drafts, tmp_path)
    for batch, plain in zip(batches, for_drafts.samples, strict=True):
        assert batch["input_ids"].tolist() == [plain.ids]
        assert batch["loss_mask"].tolist() == [[*plain.mask[:-1], 0]]
        states = torch.cat([plain.states[layer + 1] for layer in (1, 4, 6)], dim=1)
        assert_close_in_bfloat16(batch["hidden_state"], states[None])
        torch.testing.assert_close(batch["logits"][0].float(), plain.logits, rtol=0.02, atol=0.03)
