"""The real huggingface_hub client, against a stand-in on loopback."""

import os

import datasets
import pytest
from huggingface_hub import DatasetCard
from numpy.testing import assert_array_equal

from distcap import capture
from distcap.convert import push
from distcap.convert.card import dataset_card
from distcap.format.output.manifest import PartTotals
from distcap.format.output.reader import Output
from distcap.format.plan.data_plan import Source
from distcap.format.plan.job_plan import read_plan
from distcap.format.plan.model_plan import Pinned
from tests.support.commands import distcap
from tests.support.hub_uploads import TOKEN, Repository, running_hub
from tests.support.jobs import read_samples
from tests.support.outputs import noise, write_output

# The client's own, about how it calls its transport.
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with running_hub(monkeypatch) as running:
        yield running


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Three shards, which go in a commit each."""
    monkeypatch.setattr(push, "COMMIT_FILES", 3)
    write_output(tmp_path / "run")
    return tmp_path / "run"


def test_the_card_says_where_the_rows_are_not_the_plain_models(tmp_path, tiny_model):
    hooks = [{"site": "resid_post.1", "positions": "response", "pool": "mean"}]
    capture(
        tiny_model,
        ["the model reads"],
        hooks,
        output=tmp_path,
        generation={"max_new_tokens": 2},
        model={"edits": [{"site": "attn_out.0", "zero": True}]},
    )
    output = Output.open(str(tmp_path))
    card = dataset_card(output.manifest, read_plan(output.folder), "me/acts")
    for text in ("| edited at | `attn_out.0` |", "written by the model", "`response with pool: mean` |"):
        assert text in card


def test_push_is_a_private_whole_copy_with_the_manifest_last(hub, packed, tmp_path):
    result = distcap("push", packed, "me/acts")
    assert result.returncode == 0, result.stderr
    assert f"{hub.endpoint}/datasets/me/acts is complete, and private" in result.stdout
    repository = hub.repositories["me/acts"]
    assert repository.private and "manifest.json" in repository.commits[-1]
    assert not any(path.startswith("shards/") for path in repository.commits[-1])
    local = {str(path.relative_to(packed)): path.read_bytes() for path in packed.rglob("*") if path.is_file()}
    assert any(path.startswith("logs/") for path in local)
    sent = {
        path: content
        for path, content in repository.files.items()
        if path not in ("README.md", ".gitattributes")
    }
    assert sent == {path: content for path, content in local.items() if not path.startswith("logs/")}
    assert distcap("verify", repository.save(tmp_path)).returncode == 0


@pytest.mark.parametrize(
    ("output", "split"), [("packed", "validation"), ("ragged", "train"), ("tokenised", "train")]
)
def test_card_lets_datasets_open_the_shards(request, hub, output, split, tmp_path):
    output = request.getfixturevalue(output)
    assert distcap("push", output, "acts").returncode == 0
    copy = hub.repositories["me/acts"].save(tmp_path / "copy")
    opened = datasets.load_dataset(str(copy), split=split, streaming=True, cache_dir=tmp_path / "cache")
    for found, sample in zip(opened, read_samples(output, split), strict=True):
        assert set(found) == {*sample, "__url__"}
        assert (found["__key__"], found["json"]) == (sample.pop("__key__"), sample.pop("json"))
        for member, array in sample.items():
            assert_array_equal(found[member], array)


def test_card_describes_the_job_without_local_paths(hub, packed, tmp_path_factory):
    distcap("push", packed, "me/acts")
    card = DatasetCard(hub.repositories["me/acts"].files["README.md"].decode())
    assert "distcap" in card.data.tags
    assert "| `resid_post.1` | `transformer.h.1` | output | 32 | float32 |" in card.text
    assert "load_dataset('me/acts'" in card.text
    assert tmp_path_factory.getbasetemp().name not in card.content and "notes.jsonl" not in card.content


def test_card_names_a_hub_source_and_keeps_names_as_text(packed):
    output = Output.open(str(packed))
    plan = read_plan(output.folder)
    data = plan.data.model_copy(update={"source": Source(repository="allenai/c4", revision="abc123")})
    manifest = output.manifest.model_copy(update={"job": {"data": {"config": "en` |\n<b>"}}})
    card = dataset_card(manifest, plan.model_copy(update={"data": data}), "me/acts")
    assert "| source | `allenai/c4` |\n| source revision | `abc123` |\n| source config | `en b` |" in card


def test_card_says_when_the_model_was_changed(packed):
    output = Output.open(str(packed))
    model = output.manifest.model.model_copy(update={"adapter": Pinned(name="/home/me/lora", revision=None)})
    job = {"model": {"splice": {"site": "resid_post.0", "sae": "/home/me/sae"}}}
    manifest = output.manifest.model_copy(update={"model": model, "job": job})
    card = dataset_card(manifest, read_plan(output.folder), "me/acts")
    assert "| adapter | `lora` |" in card and "reconstruction | `resid_post.0` |" in card
    assert "/home" not in card


def test_card_hides_the_folder_of_a_model_that_was_passed_as_a_module(packed):
    output = Output.open(str(packed))
    model = output.manifest.model.model_copy(update={"name": "in-memory /home/me/tuned"})
    manifest = output.manifest.model_copy(update={"model": model})
    card = dataset_card(manifest, read_plan(output.folder), "me/acts")
    assert "| model | `in-memory tuned` |" in card and "/home" not in card


def test_card_gives_the_modes_of_a_mixtures_parts(packed):
    output = Output.open(str(packed))
    modes = {"web": "pack", "chat": "truncate", "code": "pack"}
    parts = {name: PartTotals(weight=1.0, mode=mode, totals={}) for name, mode in modes.items()}
    manifest = output.manifest.model_copy(update={"parts": parts})
    assert "| mode | `pack, truncate` |" in dataset_card(manifest, read_plan(output.folder), "me/acts")


def test_rerun_sends_only_what_is_missing(hub, run):
    hub.commits_left = 3
    result = distcap("push", run, "me/acts")
    assert result.returncode == 1 and "Run the command again" in result.stderr
    repository = hub.repositories["me/acts"]
    assert "manifest.json" not in repository.files
    hub.commits_left = 100
    assert "sent 1 shard, besides 2" in distcap("push", run, "me/acts").stdout
    assert "sent 0 shards" in distcap("push", run, "me/acts").stdout
    sent = [path for commit in repository.commits for path in commit]
    assert len(sent) == len(set(sent)) and sent[-1] == "manifest.json"


def test_only_public_makes_or_fills_a_public_repository(hub, run):
    hub.repositories["me/open"] = Repository(private=False)
    refused = distcap("push", run, "me/open")
    assert refused.returncode == 2 and "--public" in refused.stderr
    assert not hub.repositories["me/open"].commits
    assert "public" in distcap("push", run, "me/new", "--public").stdout
    assert not hub.repositories["me/new"].private


def test_private_repository_stays_private_and_keeps_its_card(hub, run):
    hub.repositories["me/acts"] = Repository(private=True, files={"README.md": b"mine"})
    result = distcap("push", run, "me/acts", "--public")
    assert result.returncode == 0
    assert "stays private" in result.stderr and "keeps its own README.md" in result.stderr
    assert hub.repositories["me/acts"].files["README.md"] == b"mine"


@pytest.mark.parametrize("files", [{"data.csv": b"mine"}, {"job.json": b"{}"}])
def test_repository_with_other_files_is_refused(hub, run, files):
    hub.repositories["me/acts"] = Repository(private=True, files=dict(files))
    result = distcap("push", run, "me/acts")
    assert result.returncode == 2 and "Choose another name" in result.stderr
    assert hub.repositories["me/acts"].files == files


def test_two_runs_of_one_plan_are_not_mixed(hub, run, tmp_path):
    hub.commits_left = 2
    distcap("push", run, "me/acts")
    write_output(tmp_path / "again", values=noise)
    assert (tmp_path / "again" / "job.json").read_bytes() == (run / "job.json").read_bytes()
    assert distcap("push", tmp_path / "again", "me/acts").returncode == 2


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 2048), os.remove])
def test_damaged_shard_is_not_published(hub, run, damage):
    last = max((run / "shards").iterdir())
    damage(last)
    result = distcap("push", run, "me/acts")
    assert result.returncode == 1 and last.name in result.stderr
    assert not {f"shards/{last.name}", "manifest.json"} & set(hub.repositories["me/acts"].files)


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        (None, "me/acts", "hf auth login"),
        (TOKEN + "wrong", "me/acts", "the token may write there"),
        (TOKEN, "others/acts", "the token may write there"),
        (TOKEN, "a/b/c", "Write USER/NAME"),
    ],
)
def test_bad_token_or_name_is_explained(hub, run, monkeypatch, token, repo, message):
    monkeypatch.setenv("HF_TOKEN", token or "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(run / "no-token"))
    result = distcap("push", run, repo)
    assert (result.returncode, hub.repositories) == (2, {})
    assert message in result.stderr and TOKEN not in result.stderr


def test_too_many_shards_for_the_hub_warn(hub, run, monkeypatch):
    monkeypatch.setattr(push, "FOLDER_FILES", 2)
    assert "a larger shards.size" in distcap("push", run, "me/acts").stderr


def test_push_reads_from_s3(hub, bucket, minio):
    write_output(f"{bucket}/run")
    assert distcap("push", f"{bucket}/run", "me/acts").returncode == 0
    files = hub.repositories["me/acts"].files
    stored = minio.fs.cat(minio.fs.find(f"{bucket}/run"))
    assert {path.partition("/run/")[2]: content for path, content in stored.items()}.items() <= files.items()
    assert len(stored) == len(files) - 2
