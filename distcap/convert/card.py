"""The dataset card of a pushed output. It takes chosen facts from the job, and no local path."""

import re
from pathlib import PurePosixPath

import yaml

from distcap.format.output.datasets_config import datasets_metadata
from distcap.format.output.manifest import Manifest
from distcap.format.plan.job_plan import Plan
from distcap.job.quantities import format_size
from distcap.job.schema import LENT_PREFIX

_USE = """\
## Reading it

The shards are WebDataset tars with one sample for each sequence. `datasets` gives the members as they are
stored; bfloat16 comes as its bits in uint16.

```python
from datasets import load_dataset

samples = load_dataset({repo!r}, split="train", streaming=True)
print(next(iter(samples)).keys())
```

distcap decodes them, and serves shuffled batches of rows:

```python
import distcap
from huggingface_hub import snapshot_download

acts = distcap.load(snapshot_download({repo!r}, repo_type="dataset"))
```

The upload is complete if `manifest.json` is there. It lists every shard with its checksum, and `stats.npz`
holds per-channel statistics. The terms of the model and of the source data may apply to this dataset.
"""


def dataset_card(manifest: Manifest, plan: Plan, repo: str) -> str:
    model = _public_name(manifest.model.name) if manifest.model else None
    title = (
        f"Activations of {_code(model)}" if model else "Activations" if manifest.hooks else "Token sequences"
    )
    splits = [
        [split, f"{t.docs:,}", f"{t.sequences:,}", f"{t.tokens:,}", format_size(t.bytes)]
        for split, t in manifest.totals.items()
    ]
    selections = manifest.selections
    hooks = [
        [
            _code(name),
            _code(hook.module),
            hook.side,
            f"{hook.width:,}",
            hook.store,
            _code(selections.of(name)),
        ]
        for name, hook in manifest.hooks.items()
    ]
    parts = [
        f"---\n{yaml.safe_dump(datasets_metadata(manifest), sort_keys=False)}---",
        f"# {title}",
        "Made with distcap.",
        _table(
            ["setting", "value"],
            [[key, _code(v)] for key, v in _facts(manifest, plan).items() if v is not None],
        ),
        _table(["split", "documents", "sequences", "tokens", "size"], splits),
        _table(["hook", "module", "side", "width", "store", "positions"], hooks) if hooks else "",
        _USE.format(repo=repo),
    ]
    return "\n\n".join(filter(None, parts))


def _facts(manifest: Manifest, plan: Plan) -> dict[str, object]:
    model, tokens, data = manifest.model, manifest.tokens, manifest.job.get("data", {})
    facts: dict[str, object] = {}
    if model:
        facts |= {"model": _public_name(model.name), "model revision": model.revision, "dtype": model.dtype}
        facts["adapter"] = _public_name(model.adapter.name) if model.adapter else None
        splice = (manifest.job.get("model") or {}).get("splice")
        facts["replaced by an SAE's reconstruction"] = splice["site"] if splice else None
        edits = (manifest.job.get("model") or {}).get("edits") or []
        facts["edited at"] = ", ".join(edit["site"] for edit in edits) or None
        facts["responses"] = "written by the model" if manifest.job.get("generation") else None
    if plan.data and plan.data.parts:
        for part in plan.data.parts:
            source = part.data.source
            origin = (
                f"{source.repository} at {source.revision}"
                if source.repository
                else "the uploader's own files"
            )
            facts[f"source, weight {part.weight:g}: {part.name}"] = origin
    elif plan.data and (repository := plan.data.source.repository):
        facts |= {"source": repository, "source revision": plan.data.source.revision}
        facts |= {"source config": data.get("config"), "source split": data.get("split")}
    else:
        facts["source"] = "distcap's demo" if data.get("source") == ["demo"] else "the uploader's own files"
    if tokens:
        # Where a mixture's parts differ in their mode, the plan's own may be none of theirs.
        modes = dict.fromkeys(part.mode for part in manifest.parts.values() if part.mode)
        facts["tokenizer"] = _public_name(tokens.tokenizer)
        facts |= {"mode": ", ".join(modes) or tokens.mode, "length": tokens.length}
    return facts | {
        "positions": None if manifest.hooks else str(manifest.rows),
        "mask": manifest.mask,
        "fingerprint": manifest.fingerprint,
    }


def _public_name(name: str) -> str:
    """A Hub id as it is. Of a path, which a plan keeps absolute, only the last part."""
    path = name.removeprefix(LENT_PREFIX)
    return name.removesuffix(path) + PurePosixPath(path).name if path.startswith("/") else name


def _code(value: object) -> str:
    """A code span that nothing in the value can end, nor the table's row."""
    return "`" + (re.sub(r"[`|<>\s]+", " ", str(value)).strip() or " ") + "`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
