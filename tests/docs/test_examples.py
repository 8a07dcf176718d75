"""Runs the examples of the README and the docs, each page in a folder of its own."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import distcap
from tests.support import commands, job_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS_A_SHELL = re.compile(r"[|<>$;&]|^(?!distcap |#|\s|$)", re.MULTILINE)


def blocks(page):
    return [(language, text, not skipped) for skipped, language, text in BLOCK.findall(page.read_text())]


@pytest.fixture(scope="module")
def starting_folder(tmp_path_factory):
    """What the pages take for granted: the demo's output, the examples, and a reader's own CSV."""
    folder = tmp_path_factory.mktemp("docs")
    distcap.run(
        distcap.Job.from_file(
            ROOT / "configs/demo.yaml", [f"output={folder}/runs/demo", "data.max_tokens=5k"]
        )
    )
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "reviews.csv").write_text(
        'text,label\n"Dull, and too long.",0\nA joy to read.,1\nNever again.,0\n'
    )
    return folder


def run_commands(text):
    if NEEDS_A_SHELL.search(text):
        path = {"PATH": f"{commands.BIN}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(["bash", "-euo", "pipefail", "-c", text], env=os.environ | path, check=True)
        return
    for line in text.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            done = commands.distcap(*words[1:])
            assert done.returncode == 0, f"{line}\n{done.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, starting_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(starting_folder, tmp_path / "page"))
    names = {}
    for language, text, runs in blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            Path(named[1]).write_text(text)
            distcap.Job.from_file(named[1])
        elif language == "python":
            code = compile(text, str(page), "exec")
            if runs:
                exec(code, names)
        elif language == "sh" and runs:
            run_commands(text)


def test_the_readmes_job_is_the_demo(tmp_path):
    (text,) = (text for _, text, _ in blocks(ROOT / "README.md") if text.startswith("# job.yaml"))
    (tmp_path / "job.yaml").write_text(text)
    assert distcap.Job.from_file(tmp_path / "job.yaml") == distcap.Job.from_file(ROOT / "configs/demo.yaml")


@pytest.mark.parametrize("config", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_every_config_is_a_valid_job(config):
    assert distcap.Job.from_file(config).output.startswith(("runs/", "s3://"))


def test_the_job_file_page_follows_the_schema():
    assert job_page.PAGE.read_text() == job_page.page(), "run `make docs`"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in PAGES[1:]}
