"""`show --top` and the report on an SAE's latents, against NumPy."""

import re

import numpy as np
import pytest

from distcap.inspection import latents as section
from tests.inspection.test_report import Page
from tests.support.commands import distcap
from tests.support.latents import DEAD, LATENTS, tokens_and_latents


@pytest.fixture(scope="module")
def fired(with_latents):
    """(value, sample, position, latent), strongest first."""
    found = [
        (latents[position, latent], number, position, latent)
        for number, (_, latents) in enumerate(tokens_and_latents(with_latents))
        for position, latent in np.argwhere(latents)
    ]
    return sorted(found, key=lambda hit: -hit[0])


def test_top_lists_only_the_places_where_a_latent_fires(with_latents, fired):
    counts = np.bincount([hit[3] for hit in fired])
    for latent in (counts.argmax(), np.where(counts, counts, 10**9).argmin()):
        done = distcap("show", with_latents, "--channel", latent, "--top", 40)
        places = [
            tuple(map(int, found)) for found in re.findall(r"sample (\d+), position (\d+)", done.stdout)
        ]
        assert places == [hit[1:3] for hit in fired if hit[3] == latent][:40]
    assert len(places) < 40
    done = distcap("show", with_latents, "--channel", DEAD[0], "--top", 3)
    assert done.stdout == f"latents, latent {DEAD[0]}: it never fires\n"


def test_top_without_a_channel_names_the_latents(with_latents, fired):
    done = distcap("show", with_latents, "--top", 1)
    _, number, position, latent = fired[0]
    assert f"latent {latent}, sample {number}, position {position} " in done.stdout


def test_the_report_has_rates_dead_latents_l0_and_top_contexts(with_latents, fired, tmp_path):
    assert distcap("report", with_latents, "--to", tmp_path / "report.html").returncode == 0
    page = Page(tmp_path / "report.html")
    rows = sum((tokens != 0).sum() for tokens, _ in tokens_and_latents(with_latents))
    dead = LATENTS - len({hit[3] for hit in fired})
    assert f"{LATENTS} {len(fired) / rows:.4g} {dead} {dead / LATENTS:.1%} 0" in page.words
    assert "Firing rates" in page.plots
    shown = re.split(r"latent (\d+) fires on (\S+)% of the rows", page.words)[1:]
    assert len(shown) == 3 * section.SHOWN_LATENTS
    for latent, rate, text in zip(shown[::3], shown[1::3], shown[2::3], strict=True):
        hits = [hit for hit in fired if hit[3] == int(latent)]
        assert float(rate) == pytest.approx(100 * len(hits) / rows, rel=1e-3)
        samples = list(dict.fromkeys(hit[1] for hit in hits))[: section.SHOWN_CONTEXTS]
        assert list(map(int, re.findall(r"sample (\d+)", text))) == samples


def test_the_report_of_a_large_output_searches_a_sample_and_says_so(
    with_latents, fired, tmp_path, monkeypatch
):
    monkeypatch.setattr(section, "SEARCHED_SEQUENCES", 6)
    assert distcap("report", with_latents, "--to", tmp_path / "report.html").returncode == 0
    words = Page(tmp_path / "report.html").words
    assert "strongest in a sample of 6 sequences" in words
    latent, value, number = re.search(r"latent (\d+) fires .*? rows (\S+) sample (\d+)", words).groups()
    strongest = next(hit[0] for hit in fired if (hit[1], hit[3]) == (int(number), int(latent)))
    assert float(value) == pytest.approx(strongest, rel=1e-3)
