"""Every site of every family equals its value by hand, or is refused. docs/sites.md says which."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from distcap.errors import DistcapError
from distcap.model.capture import predictions
from distcap.model.loading.traced_model import trace_model
from distcap.model.planning import pin_model
from distcap.model.sites.choosing import choose_hooks
from distcap.model.sites.points import attach
from distcap.model.sites.structure import BLOCK_SITES, MODEL_SITES
from tests.support.models import (
    FAMILIES,
    job_for,
    members_from,
    plain_sites,
    started,
    token_sample,
    worst_error,
)

SITES = [*(f"{site}.1" for site in BLOCK_SITES), *MODEL_SITES]
SAMPLES = [token_sample(length, ordinal) for ordinal, length in enumerate([25, 26, 3, 24, 1, 26, 150, 147])]
PAGE = Path(__file__).parents[3] / "docs" / "sites.md"


def expected_sites(model):
    return plain_sites(model, SAMPLES[0].input, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_site_equals_its_value_by_hand_or_is_refused(family, name, caplog):
    folder, model = family(name)
    there = expected_sites(model)
    job = job_for(folder, [{"site": site, "store": "topk:5" if site == "logits" else None} for site in there])
    with started(job, SAMPLES) as (capturer, _):
        assert any(batch.padding for batch in capturer.capture(SAMPLES)) == ("loss" not in there)
        stored = members_from(capturer, SAMPLES)
        structure = capturer.hooked.structure
    assert not [record for record in caplog.records if record.name.startswith("distcap")], (
        "something fell back"
    )
    for sample, members in zip(SAMPLES, stored, strict=True):
        expected = plain_sites(model, sample.input, 1)
        if "logits" in expected:
            top = torch.tensor(expected.pop("logits")).topk(5)
            assert worst_error(members["logits.values.npy"], top.values) < 1e-4
            assert (members["logits.indices.npy"] == top.indices.numpy()).mean() > 0.99
        for site, rows in expected.items():
            assert worst_error(members[f"{site}.npy"], rows) < 1e-4, site
    for site in set(SITES) - set(there):
        with pytest.raises(DistcapError, match=rf"has no {site}: \w.* It has resid_pre"):
            choose_hooks(job_for(folder, [site]).capture, model, structure, name)


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "GPT-NeoX", "BERT", "T5 1.1 encoder", "Phi-3", "OPT"])
def test_fused_kernels_keep_the_last_token(family, name):
    folder, model = family(name)
    samples = [token_sample(length, length, positions=[-1]) for length in (30, 29, 30, 4)]
    with started(job_for(folder, ["resid_post.1"], positions="last"), samples) as (capturer, _):
        assert ("narrowed" in capturer.description) == (name not in ("BERT", "OPT"))
        for sample, members in zip(samples, members_from(capturer, samples), strict=True):
            expected = plain_sites(model, sample.input, 1)["resid_post.1"][-1:]
            assert worst_error(members["resid_post.1.npy"], expected) < 1e-4


@pytest.mark.parametrize("name", ["GPT-2", "Gemma 2", "Granite"])
def test_mean_loss_is_transformers_own(family, name, monkeypatch):
    monkeypatch.setitem(predictions._PIECE_ELEMENTS, "cpu", 700)
    folder, model = family(name)
    with started(job_for(folder, ["loss"], store="sign"), SAMPLES[:1]) as (capturer, _):
        sizes = []
        capturer.hooked.model.lm_head.register_forward_hook(
            lambda _, __, logits: sizes.append(logits.numel())
        )
        [members] = members_from(capturer, SAMPLES[:1])
    ids = torch.tensor(SAMPLES[0].input).long()[None]
    assert members["loss.npy"][0] == 0
    assert members["loss.npy"][1:].mean() == pytest.approx(model(input_ids=ids, labels=ids).loss.item(), 1e-5)
    assert max(sizes) <= 700


@pytest.mark.parametrize(
    ("name", "site"),
    [("GPT-2", "resid_mid"), ("Granite", "mlp_out"), ("GPT-NeoX", "attn_k"), ("T5 encoder", "resid_post")],
)
def test_a_site_can_be_replaced(family, name, site):
    folder, model = family(name)
    job = job_for(folder, [f"{site}.1"])
    point = trace_model(job, pin_model(job)).structure.blocks[1].sites[site]
    before, seen = expected_sites(model), []
    with attach(model, point, seen.append), attach(model, point, lambda x: 2 * x, first=True):
        after = plain_sites(model, SAMPLES[0].input, 1)
    assert worst_error(seen[0][0].numpy(), 2 * before[f"{site}.1"]) < 1e-5
    assert not np.allclose(after["final_norm"], before["final_norm"], atol=1e-3)
    if site == "resid_mid":  # The skip connection carries the replacement too.
        added = model.transformer.h[1].mlp(model.transformer.h[1].ln_2(seen[0])).detach()
        assert worst_error(after["resid_post.1"], (seen[0] + added)[0]) < 1e-5


def test_the_table_in_the_docs_is_current(family):
    """UPDATE_DOCS=1 rewrites it."""
    there = {name: expected_sites(family(name)[1]) for name in FAMILIES}
    varying = [site for site in SITES if not all(site in sites for sites in there.values())]
    names = {site: f"`{site.removesuffix('.1')}`" for site in SITES}
    rows = [["family", *map(names.get, varying)], ["---"] * (len(varying) + 1)]
    rows += [[name, *("yes" if site in sites else "-" for site in varying)] for name, sites in there.items()]
    common = ", ".join(names[site] for site in SITES if site not in varying)
    text = f"Every family has {common}.\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = re.sub(r"(?s)(<!-- families -->\n).*?(<!-- end -->)", rf"\g<1>{text}\g<2>", PAGE.read_text())
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page)
    assert text in PAGE.read_text()
