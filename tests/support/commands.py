"""Runs distcap's commands as a user types them."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def distcap(*arguments):
    """In this process, which saves the seconds that importing torch takes."""
    from distcap.cli.app import main

    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as end,
    ):
        main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, end.value.code or 0, stdout.getvalue(), stderr.getvalue())


def launch(program, *arguments, env=None, cwd=None, timeout=300):
    """In a new process. `program` is one of the environment's: python, distcap, accelerate or torchrun."""
    command = [str(BIN / program), *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, env=environment, cwd=cwd, timeout=timeout, capture_output=True, text=True)


def skip_unless(present, reason):
    """A missing server skips a test on a user's machine, and fails it where .ci/run has installed one."""
    if present:
        return
    if os.environ.get("DISTCAP_REQUIRE_SERVERS"):
        pytest.fail(reason)
    pytest.skip(reason)
