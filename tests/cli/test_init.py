import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from distcap import Job
from tests.support.commands import distcap

ROOT = Path(__file__).parents[2]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_writes_the_demo_job_and_the_launch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert distcap("init").returncode == 0
    assert Job.from_file("job.yaml") == Job.from_file(ROOT / "configs/demo.yaml", ["run.take_over=true"])
    assert files(tmp_path / "launch") == files(ROOT / "launch")
    assert "--tasks" in subprocess.check_output(["launch/submit.sh", "--help"], text=True)


def test_the_job_files_commented_keys_are_valid_too(tmp_path):
    distcap("init", tmp_path)
    body = (tmp_path / "job.yaml").read_text().partition("\n\n")[2]
    (tmp_path / "job.yaml").write_text(body.replace("\n  # ", "\n  "))
    job = Job.from_file(tmp_path / "job.yaml")
    assert (job.run.batch_tokens, job.data.keep) == (8192, ["label"])


def test_files_and_links_that_are_there_are_left_alone(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/submit.sh").symlink_to(tmp_path / "nowhere")
    result = distcap("init", tmp_path)
    assert (result.returncode, result.stdout.count("kept ")) == (0, 2)
    assert (tmp_path / "job.yaml").read_text() == "mine"
    assert not (tmp_path / "nowhere").exists()
    assert (tmp_path / "launch/task.sbatch").exists()


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    result = distcap("init", tmp_path / "file")
    assert result.returncode == 2
    assert "cannot write" in result.stderr


def test_a_wheel_holds_what_it_writes(tmp_path):
    pytest.importorskip("setuptools", "77")
    source = tmp_path / "source"
    for name in ("distcap", "launch"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    run = "import distcap.cli.app as app; print(app.__file__); app.main(['init', 'new'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    said = subprocess.check_output([sys.executable, "-c", run], cwd=tmp_path, env=environment, text=True)
    assert said.startswith(str(tmp_path / "installed"))
    assert files(tmp_path / "new/launch") == files(ROOT / "launch")
    assert (tmp_path / "new/job.yaml").exists()
    assert os.access(tmp_path / "new/launch/submit.sh", os.X_OK)
