"""A real SLURM cluster of one node on loopback, with two make-believe GPUs and a partition that preempts."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.commands import BIN
from tests.support.minio import free_port
from tests.support.waiting import wait_until

HOW_TO_GET = "needs root, and SLURM: apt-get install slurm-wlm munge"
_PATH = os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin"])


def can_run_slurm():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    return os.geteuid() == 0 and all(shutil.which(program, path=_PATH) for program in programs)


@dataclass(frozen=True)
class Slurm:
    folder: Path

    @property
    def environment(self):
        """Nothing in it leads to a cluster that the tests themselves may be running on."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH_", "SRUN_"))}
        return kept | {"PATH": _PATH, "SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command, cwd=None, check=True, env=None):
        environment = self.environment | (env or {})
        words = list(map(str, command))
        result = subprocess.run(words, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0 or not check, result.stdout + result.stderr
        return result

    def job(self, job_id):
        """The fields that scontrol shows, such as JobState and Restarts."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id).stdout))

    def queue(self):
        return self.run("squeue", "--noheader").stdout

    def cancel_all(self):
        self.run("scancel", "--user", "root", check=False)
        wait_until(lambda: not self.queue(), self.queue, 60)


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket",
        "StateSaveLocation": folder / "controller",
        "SlurmdSpoolDir": folder / "node",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "MailProg": "/bin/true",
        # Containers have no cgroups to spare, and the node claims more than the machine has.
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 500,
        "MaxArraySize": 3,
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "GresTypes": "gpu",
    }
    lines = [
        *(f"{name}={value}" for name, value in settings.items()),
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=40000 Gres=gpu:2",
        "PartitionName=usual Nodes=ALL Default=YES",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def running_slurm():
    with contextlib.ExitStack() as stack:
        # Not under pytest's folder: munge wants all to reach its socket, whose path must be short too.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        slurm, log = Slurm(folder), stack.enter_context(open(folder / "daemons.log", "a"))
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("controller", "node"):
            (folder / name).mkdir()

        def start(*command):
            daemon = subprocess.Popen(command, env=slurm.environment, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def is_idle():
            return slurm.run("sinfo", "--noheader", "--format=%t", check=False).stdout.strip() == "idle"

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, (folder / "daemons.log").read_text, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(is_idle, (folder / "daemons.log").read_text, 60)
        stack.callback(slurm.cancel_all)
        yield slurm
