"""A job of very many shards, laid out on disk without running it."""

import json
import os
import shutil

from distcap.format.plan.job_plan import Plan


def lay_out_huge_job(finished, output, lanes, shards_a_lane):
    """Repeats the first shard of a finished one-lane output. No lane is summarised yet.

    The tars and statistics are hard links, so the whole takes little room.
    """
    plan = json.loads((finished / "job.json").read_text())
    plan["data"]["lanes"] *= lanes
    (first,) = finished.glob("receipts/train-00000/000000.*.json")
    receipt, checksum = first.read_text(), first.name.split(".")[1]
    entry, count = json.loads(receipt)["shard"], lanes * shards_a_lane
    plan["estimate"] |= {"shards": count} | {
        key: count * entry[key] for key in ("bytes", "tokens", "sequences")
    }
    end = json.loads((finished / "receipts/lanes/train-00000.end.json").read_text()) | {
        "shards": shards_a_lane
    }
    (output / "shards").mkdir(parents=True)
    (output / "receipts/lanes").mkdir(parents=True)
    (output / "job.json").write_bytes(Plan.model_validate(plan).to_bytes(indent=1))
    for lane in range(lanes):
        name = f"train-{lane:05d}"
        (output / f"receipts/{name}").mkdir()
        (output / f"receipts/lanes/{name}.end.json").write_text(json.dumps(end))
        # A file can have only so many links, so each lane links to copies of its own.
        tar = shutil.copy(finished / entry["path"], f"{output}/shards/{name}-000000.tar")
        stem = f"{output}/receipts/{name}/{{:06d}}.{checksum}"
        statistics = shutil.copy(first.with_suffix(".safetensors"), f"{stem.format(0)}.safetensors")
        for number in range(shards_a_lane):
            with open(f"{stem.format(number)}.json", "w") as file:
                file.write(receipt.replace("train-00000-000000", f"{name}-{number:06d}"))
            if number:
                os.link(tar, f"{output}/shards/{name}-{number:06d}.tar")
                os.link(statistics, f"{stem.format(number)}.safetensors")
