"""Uploads to S3 when each connection is slow, as on a real network, and what they cost each thread."""

import os

from benchmarks.capture import job
from benchmarks.race import Contender, judge, race
from benchmarks.texts import write_texts
from tests.support.jobs import save_tiny_model
from tests.support.minio import HOW_TO_GET, find_minio, running_minio
from tests.support.proxy import running_proxy

CONNECTION_MB = 20
CPU_TIME = "{:.2f} CPU-seconds a GB"
WIDTH = 4096


def connections(folder):
    if not find_minio():
        print(f"\nS3 over slow connections: skipped; it {HOW_TO_GET}")
        return
    tokenizer = str(save_tiny_model(folder / "tokenizer"))
    settings = job(
        write_texts(folder), None, "float32", [{"module": "table"}], tokenizer=tokenizer, length=128
    )
    settings["model"] |= {"loader": "benchmarks.contenders.limits:lookup", "kwargs": {"width": WIDTH}}
    settings["run"] = {"threads": 1}  # Keeps all of torch's work on the main thread.
    with running_minio(folder / "minio") as minio, running_proxy(minio.endpoint) as proxy:
        proxy.upload_rate = CONNECTION_MB * 1e6
        os.environ.update(minio.environment, AWS_ENDPOINT_URL=proxy.url)
        common = {"bucket": minio.new_bucket(), "per_token": WIDTH * 4 / 1e6}
        contenders = [
            Contender(
                f"shards of at most {size}",
                "threads:capture",
                job=settings | {"shards": {"size": size}},
                **common,
            )
            for size in ("500MB", "10MB")
        ]
        race(
            f"MinIO behind a proxy that holds each connection to {CONNECTION_MB} MB/s",
            contenders,
            2147,
            268,
            "MB",
        )
    for one in contenders:
        judge(one.name, one.rate / CONNECTION_MB, 8, "{:.1f} connections' worth")
        judge("the busiest thread but the model's", one.median("busiest"), 0.7, CPU_TIME, at_most=True)
        print(f"     the model's, with planning and statistics: {CPU_TIME.format(one.median('main'))}")
