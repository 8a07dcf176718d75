"""`distcap stats`: what a complete output holds, from its manifest alone."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distcap.cli.arguments import JsonOption, OutputOrJob, target_from
from distcap.cli.printing import say, say_json, say_table
from distcap.job.quantities import first_few, format_size

if TYPE_CHECKING:
    from distcap.format.output.manifest import Manifest

_MEASURES = {
    "mean_loss": "mean loss (nats)",
    "perplexity": "perplexity",
    "bits_per_byte": "bits per source byte",
    "mean_base_loss": "mean loss of the untouched model",
    "mean_ablated_loss": "mean loss with the site zeroed",
    "loss_recovered": "share of the loss recovered",
    "cross_entropy_increase": "cross-entropy increase",
    "mean_kl": "mean KL",
    "gzip_ratio_median": "gzip ratio, median",
    "gzip_ratio_std": "gzip ratio, standard deviation",
}


def stats(arguments: OutputOrJob, as_json: JsonOption = False) -> None:
    """Print what a complete output holds."""
    from distcap.format.output.reader import Output

    output, options, _ = target_from(arguments)
    manifest = Output.open(output, options).manifest
    if as_json:
        fields: dict[str, Any] = manifest.model_dump(mode="json", exclude={"shards"})
        say_json(fields | {"shards": len(manifest.shards)})
    else:
        say_stats(manifest)


def say_stats(manifest: "Manifest") -> None:
    from distcap.cli.outcome import left_out, shortfalls

    if manifest.model:
        say(f"Model: {manifest.model.name} ({manifest.model.dtype})")
    if source := manifest.job.get("data", {}).get("source"):
        say(f"Source: {first_few(source, 1)}")
    say()
    shards = Counter(entry.split for entry in manifest.shards)
    _say_totals(
        manifest,
        [
            (split, t.docs, t.sequences, t.tokens, shards[split], format_size(t.bytes))
            for split, t in manifest.totals.items()
        ],
        ("split", "documents", "sequences", "tokens", "shards", "size"),
    )
    if manifest.parts:
        say()
        _say_totals(
            manifest,
            [
                (name, f"{part.weight:g}", part.mode or "", split, t.docs, t.sequences, t.tokens)
                for name, part in manifest.parts.items()
                for split, t in part.totals.items()
            ],
            ("part", "weight", "mode", "split", "documents", "sequences", "tokens"),
        )
    if manifest.hooks:
        say()
        rows = {name: sum(t.rows.get(name, 0) for t in manifest.totals.values()) for name in manifest.hooks}
        say_table(
            [
                (name, h.width, h.store, rows[name], format_size(rows[name] * h.row_bytes))
                for name, h in manifest.hooks.items()
            ],
            ("hook", "width", "store", "rows", "size"),
        )
    latents = [
        (split, name, f"{counts.l0:.4g}", counts.dead, counts.rows_over_k)
        for split, by_hook in manifest.latents.items()
        for name, counts in by_hook.items()
    ]
    if latents:
        say()
        say_table(latents, ("split", "hook", "L0", "dead latents", "rows over K"))
    measures = [
        (split, _MEASURES.get(name, name), f"{value:.6g}")
        for split, values in manifest.measures.items()
        for name, value in values.items()
    ]
    if measures:
        say()
        say_table(measures, ("split", "measure", "value"))
    if notes := left_out(manifest) + shortfalls(manifest) + _without_a_share(manifest):
        say("\n".join(["", *notes]))


def _say_totals(manifest: "Manifest", rows: Sequence[Sequence[Any]], header: Sequence[str]) -> None:
    """Images and sound have no tokens to count."""
    shown = [at for at, name in enumerate(header) if name != "tokens" or not manifest.media]
    say_table([[row[at] for at in shown] for row in rows], [header[at] for at in shown])


def _without_a_share(manifest: "Manifest") -> list[str]:
    return [
        f"In the {split} split, zeroing the site does not raise the loss, so no share of it can be recovered."
        if "cross_entropy_increase" in values
        else "For the share of the loss recovered, capture loss, base_loss and ablated_loss together."
        for split, values in manifest.measures.items()
        if "mean_ablated_loss" in values and "loss_recovered" not in values
    ][:1]
