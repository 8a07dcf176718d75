"""`distcap report`: its numbers against NumPy, and its page against an HTML parser."""

import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distcap as package
from distcap.format.output.reader import Output
from distcap.inspection import report, summary
from distcap.read.split import StoredSplit
from tests.support.commands import distcap
from tests.support.jobs import read_samples
from tests.support.outputs import noise, write_output

PLOTS = ["Norm by layer", "Norm by position", "Outlier channels", "Sparsity", "Sequence lengths"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(path.read_text("utf-8"))
        self.text = "".join(self.pieces)
        self.words = " ".join(" ".join(self.pieces).split())
        self.plots = {found["alt"]: found["src"] for tag, found in self.tags if tag == "img"}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)


def summary_of(output):
    return summary.summarise(StoredSplit(Output.open(str(output)), "train"))


def write_page(output, path, *flags):
    result = distcap("report", output, "--to", path, *flags)
    assert result.returncode == 0, result.stderr
    return Page(path)


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return write_page(run, tmp_path_factory.mktemp("report") / "new folder" / "page.html")


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes nearly all of a report's time."""
    monkeypatch.setattr(report, "draw_plots", lambda *arguments: [])


def test_page_needs_no_other_file(page):
    assert list(page.plots) == PLOTS
    for source in page.plots.values():
        kind, _, content = source.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")
    assert [tag for tag, found in page.tags if "src" in found or "href" in found] == ["img"] * 5


def test_page_gives_the_job_sizes_and_drops(page, run):
    samples = read_samples(run)
    tokens = sum(len(sample["tokens.npy"]) for sample in samples)
    assert f"tokens {tokens:,} sequences 81 documents 81" in page.words
    assert f"resid_post.1 transformer.h.1, output float32 32 {tokens:,}" in page.words
    for phrase in ("dropped: empty 1", "81 of 500 docs", "mode: truncate", "perplexity", "0 of 1"):
        assert phrase in page.words


def test_dataset_text_stays_text(page, texts):
    assert texts[0] in page.text and "<i>$x$.jsonl" in page.text
    assert not {"script", "i"} & {tag for tag, _ in page.tags}


def test_summary_agrees_with_numpy(run):
    found = summary_of(run)
    samples = read_samples(run)
    rows = [sample["resid_post.1.npy"] for sample in samples]
    content = np.concatenate([of[1:] for of in rows], dtype=np.float64)
    hook = {hook.name: hook for hook in found.hooks}["resid_post.1"]
    assert_allclose(hook.mean_norm, np.linalg.norm(content, axis=1).mean(), rtol=1e-5)
    assert_allclose(hook.special_norm, np.linalg.norm(rows[0][0]), rtol=1e-4)
    assert_allclose(hook.rms, np.sqrt(np.square(content).mean(axis=0)), rtol=1e-5)
    assert_allclose(hook.share_positive, (content > 0).mean(axis=0))
    assert found.lengths.tolist() == [len(of) for of in rows] and found.sampled == len(rows)
    means = [
        np.mean([np.linalg.norm(of[p]) for of in rows if p < len(of)]) for p in range(max(map(len, rows)))
    ]
    assert_allclose(found.norms_by_position["resid_post.1"], means, rtol=1e-5)


def test_outlier_and_dead_channels_are_named(tmp_path, no_plots):
    def values(hook, first, count, width):
        return np.tile(np.float32([1, 1, -1, 50, 1, -2, 1, 1]), (count, 1))

    write_output(tmp_path / "run", values=values, validation=2)
    page = write_page(tmp_path / "run", tmp_path / "page.html", "--split", "validation")
    assert "float32 8 32 1.02 kB 50.1 75.0% 2 3 ×50.0 , 5 ×2.0 , 0 ×1.0" in page.words  # noqa: RUF001


def test_logits_are_among_the_hooks_though_they_have_no_statistics(tmp_path, no_plots):
    write_output(tmp_path / "run", [5], {"logits": (9, "topk:2")})
    assert (
        "logits logits, output topk:2 9 5 80 B" in write_page(tmp_path / "run", tmp_path / "page.html").words
    )


def test_rows_are_sampled_within_the_limit_from_all_parts(tmp_path, monkeypatch):
    written = write_output(tmp_path / "run", [16] * 60, {"resid_post.2": 256}, per_shard=10, values=noise)
    monkeypatch.setattr(summary, "SAMPLED_BYTES", 200_000)
    reads, read = [], Output.read
    monkeypatch.setattr(Output, "read", lambda o, e, a, b: reads.append((e.path, b - a)) or read(o, e, a, b))
    assert summary_of(written.url).sampled == 12
    assert len({path for path, _ in reads}) == 6 and sum(size for _, size in reads) < 250_000


def test_every_site_is_among_the_few_hooks_that_are_plotted(tmp_path):
    hooks = {f"resid_post.{layer}": 4 for layer in range(9)} | {"mlp_gate.4": (8, "sign"), "loss": 1}
    found = summary_of(write_output(tmp_path / "run", [3], hooks).url)
    assert [hook.name for hook in found.plotted] == [
        *(f"resid_post.{n}" for n in range(0, 9, 2)),
        "mlp_gate.4",
    ]


def test_launches_of_a_rank_are_summed(tmp_path, no_plots):
    write_output(tmp_path / "run")
    (tmp_path / "run" / "logs").mkdir()
    for number, (share, forward, outcome) in enumerate(
        [(1, 10, "stopped"), (0, 15, "done"), (1, 20, "done")]
    ):
        record = dict.fromkeys(["task", "tasks", "started", "updated", "bytes", "padding"], 1)
        record |= {
            "share": share,
            "shares": 2,
            "arguments": [],
            "outcome": outcome,
            "shards": 3,
            "tokens": 800,
        }
        record["seconds"] = {"start_up": 5, "forward": forward}
        (tmp_path / "run" / "logs" / f"{number}.json").write_text(json.dumps(record))
    page = write_page(tmp_path / "run", tmp_path / "page.html")
    assert "0 of 2 20 s 3 53 done 1 of 2 40 s 6 53 done after 2 launches" in page.words
    assert ("div", {"class": "forward", "style": "width: 75.00%", "title": "forward: 30 s"}) in page.tags


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("settings", "plots"),
    [
        ({"positions": "mean", "values": lambda _, __, n, width: np.zeros((n, width), "f4")}, [0, 2, 3, 4]),
        (
            {"positions": "last", "hooks": {"_conv": (40, "int8"), "mlp_act.1": (9, "topk:2")}},
            [0, 1, 2, 3, 4],
        ),
        ({"lengths": [1], "hooks": {"logits": (9, "topk:2"), "loss": 1}}, [4]),
    ],
)
def test_odd_outputs_get_the_plots_that_apply(tmp_path, settings, plots):
    write_output(tmp_path / "run", **settings)
    assert list(write_page(tmp_path / "run", tmp_path / "page.html").plots) == [PLOTS[i] for i in plots]


def test_job_that_only_tokenises_can_be_looked_at(tiny_model, corpus, tmp_path):
    output = tmp_path / "run"
    data = {"source": corpus, "shuffle": False}
    package.run({"output": output, "data": data, "tokens": {"tokenizer": tiny_model, "length": 32}})
    page = write_page(output, tmp_path / "page.html")
    assert list(page.plots) == ["Sequence lengths"] and "<|end|>Note 0-0:" in page.text
    assert "<|end|>Note0-0:" in distcap("show", output).stdout.replace(" ", "")
    assert "has only tokens" in distcap("show", output, "--top", 3).stderr


def test_report_replaces_only_an_earlier_report(run, tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    assert [distcap("report", run).returncode for _ in range(2)] == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    (tmp_path / "report.html").write_text("<p>mine</p>")
    for flags in ([], ["--to", tmp_path], ["--to", "/"]):
        assert "is not a report" in distcap("report", run, *flags).stderr
    assert (tmp_path / "report.html").read_text() == "<p>mine</p>"


def test_views_read_from_s3(bucket, tmp_path, no_plots):
    write_output(f"{bucket}/run")
    assert "tokens 192 sequences 12" in write_page(f"{bucket}/run", tmp_path / "page.html").words
    assert (
        "191  sample 11, position 15" in distcap("show", f"{bucket}/run", "--channel", 0, "--top", 1).stdout
    )
