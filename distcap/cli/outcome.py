"""What `generate` says before and after a rank's work."""

import json
import shlex

from distcap.cli.printing import say
from distcap.format.output.manifest import Manifest
from distcap.format.plan.job_plan import Plan
from distcap.job.quantities import counted, format_duration, format_size
from distcap.runtime.identity import Identity
from distcap.runtime.progress import Progress


def say_estimate(plan: Plan) -> None:
    estimate = plan.estimate
    has_tokens = plan.data is not None and plan.data.tokens is not None
    amount = counted(estimate.tokens, "token") if has_tokens else counted(estimate.sequences, "sample")
    size = format_size(estimate.bytes + estimate.record_bytes)
    say(f"Plan: about {amount} in {counted(estimate.shards, 'shard')}, {size}.")


def say_outcome(output: str, manifest: Manifest | None, identity: Identity, progress: Progress) -> None:
    if progress.published:
        say(
            f"{identity.prefix}Wrote {counted(len(progress.published), 'shard')} "
            f"({format_size(progress.bytes)}) in {format_duration(progress.capture_seconds)}, "
            f"at {progress.rate:,.0f} tokens a second."
        )
    if manifest is None:
        say(
            f"Share {identity.share} of {identity.shares} is done, but not yet the whole job. "
            f"See `distcap status {shlex.quote(output)}`."
        )
    else:
        say_complete(output, manifest)


def say_complete(output: str, manifest: Manifest) -> None:
    totals = manifest.totals.values()
    tokens, size = sum(split.tokens for split in totals), sum(split.bytes for split in totals)
    amount = (
        counted(tokens, "token") if tokens else counted(sum(split.sequences for split in totals), "sample")
    )
    hook = next(iter(manifest.hooks), None)
    first = f'rows = next(acts.batches("{hook}", batch_size=4096))' if hook else 'tokens = acts[0]["tokens"]'
    lines = [
        f"The job is complete: {output} holds {amount} in {counted(len(manifest.shards), 'shard')}, "
        f"{format_size(size)}. To read it:\n",
        "    import distcap",
        f"    acts = distcap.load({json.dumps(output, ensure_ascii=False)})",
        f"    {first}",
    ]
    notes = [*left_out(manifest), *shortfalls(manifest)]
    say("\n".join([*lines, "", *notes] if notes else lines))


def left_out(manifest: Manifest) -> list[str]:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in manifest.dropped.items() if count)
    cut = f"Cut to tokens.length: {counted(manifest.truncated, 'document')}."
    notes = [f"Dropped: {dropped}."] * bool(dropped) + [cut] * bool(manifest.truncated)
    notes += _spent_on_bad_files(manifest)
    for name, hook in manifest.hooks.items():
        if rows := sum(split[name].rows_over_k for split in manifest.latents.values() if name in split):
            notes.append(
                f"{name}: {counted(rows, 'row')} had more latents than {hook.store} holds, and kept the "
                "largest. A larger K in the hook's store keeps more."
            )
    return notes


def _spent_on_bad_files(manifest: Manifest) -> list[str]:
    """Shards of images and sound are cut before they are decoded, so none takes a bad one's place."""
    keys, got = manifest.job.get("data", {}), manifest.totals["train"].docs
    if not manifest.media or not manifest.dropped.get("malformed") or "train" in manifest.shortfall:
        return []
    reason = "A file that fails as it is decoded uses up its part of the budget"
    if got < (asked := keys.get("max_docs") or 0):
        return [f"{reason}, so there are {got:,} of {asked:,} documents. Raise data.max_docs for more."]
    return [f"{reason}. Raise data.max_tokens to make up for any."] if keys.get("max_tokens") else []


def shortfalls(manifest: Manifest) -> list[str]:
    return [
        f"The {split} split is {short.asked - short.got:,} {short.unit} short of {short.asked:,}: "
        + (
            f"there is no more of {' and '.join(short.parts)}, so the parts are out of proportion."
            if short.parts
            else "the source has no more."
            if short.source_exhausted
            else "a lane ran dry while others had data left. data.lanes=1 would use it."
        )
        for split, short in manifest.shortfall.items()
    ]
