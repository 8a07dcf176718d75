"""Folders that really are read-only or full, for root too, whom permissions do not stop."""

import os
import subprocess
from functools import cache

from tests.support.commands import BIN

_ALONE = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


@cache
def can_mount():
    try:
        return (
            subprocess.run([*_ALONE, "mount", "-t", "tmpfs", "none", "/tmp"], capture_output=True).returncode
            == 0
        )
    except FileNotFoundError:
        return False


def on_a_small_disk(folder, options, script, *arguments):
    """Runs a shell script with a tmpfs over `folder`, which nothing else sees and which ends with it."""
    mounting = f'mount -t tmpfs -o {options} none "$0" || exit 99\n{script}'
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = [*_ALONE, "sh", "-c", mounting, folder, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
