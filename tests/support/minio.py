"""A real MinIO server on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret-value"
HOW_TO_GET = "needs MinIO: run `make tools` (it uses micromamba), or put `minio` on the PATH"


def find_minio():
    tools = Path(__file__).parents[2] / ".tools" / "bin"
    return shutil.which("minio", path=f"{tools}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Minio:
    endpoint: str

    @property
    def options(self):
        """For fsspec."""
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def new_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        self.fs.mkdir(name)
        return f"s3://{name}"


@contextlib.contextmanager
def running_minio(folder):
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [find_minio(), "server", str(folder), "--address", address, "--quiet"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
    try:
        _wait_until_ready(f"http://{address}/minio/health/cluster")
        yield Minio(f"http://{address}")
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(url):
    for _ in range(600):
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.1)
    raise RuntimeError("MinIO did not start")
