"""Writes outputs whose rows are known, through the real shard writer and merge, with no model."""

from dataclasses import dataclass

import numpy as np

from distcap.format.names import PLAN_PATH, LaneId, ShardId
from distcap.format.output.inventory import LaneEnd
from distcap.format.output.merge import merge
from distcap.format.plan.data_plan import DataPlan, Lane, LaneCounts, TokenPlan, Volume
from distcap.format.plan.hooks import INT8_GROUP, HookRecord, decode
from distcap.format.plan.job_plan import Estimate, Plan, ShardLimits
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Moments
from distcap.format.shard.writer import ShardWriter
from distcap.storage.opening import open_folder

BOS, VOCABULARY = 0, 1000


@dataclass
class Written:
    url: str
    samples: list
    rows: dict
    """By hook, `[rows, width]` for each sequence, as they were before they were encoded."""

    def stacked(self, hook):
        return np.concatenate(self.rows[hook])

    @property
    def special(self):
        """For each row of the output, whether its token is special."""
        return np.concatenate([_special_rows(sample) for sample in self.samples])

    @property
    def sequence_of_row(self):
        return np.repeat(np.arange(len(self.samples)), [len(_special_rows(s)) for s in self.samples])


def numbered(hook, first_row, count, width):
    """Channel 0 is the row's number in the output, and the other channels are noise."""
    rng = np.random.default_rng([first_row, *hook.encode()])
    rows = rng.standard_normal((count, width), np.float32)
    rows[:, 0] = np.arange(first_row, first_row + count)
    return rows


def noise(hook, first_row, count, width):
    return np.random.default_rng([first_row, *hook.encode()]).standard_normal((count, width), np.float32)


def make_samples(lengths, positions="all", seed=0, columns=lambda i: {"label": i % 3}):
    """Random tokens after a BOS. A sequence of eight or more holds two documents, with a BOS between."""
    rng = np.random.default_rng(seed)
    samples = []
    for i, length in enumerate(map(int, lengths)):
        tokens = rng.integers(1, VOCABULARY, length, dtype=np.int32)
        starts = [0, length // 2] if length >= 8 and positions != "mean" else [0]
        tokens[starts] = BOS
        docs = [
            {"file": "notes.jsonl", "byte": 0, "row": 2 * i + n, "offset": 0, "start": start + 1, "end": end}
            | {"columns": columns(2 * i + n)}
            for n, (start, end) in enumerate(zip(starts, [*starts[1:], length], strict=True))
        ]
        stored = {"content": np.flatnonzero(tokens != BOS), "last": np.array([length - 1])}.get(positions)
        stored = None if stored is None else stored.astype(np.int32)
        samples.append(Sample(i, tokens, {"docs": docs}, tokens == BOS, stored))
    return samples


def write_output(
    url,
    lengths=(16,) * 12,
    hooks=None,
    *,
    per_shard=5,
    positions="all",
    values=numbered,
    samples=None,
    rows_per_sample=None,
    lanes=1,
    validation=0,
    tokenizer="no-tokenizer",
    finish=True,
    options=None,
):
    """`hooks` maps a name to a width or to (width, store). `rows_per_sample` is by hook, for array inputs.

    The last `validation` samples form that split. With `finish=False` no lane ends and nothing is merged.
    """
    samples = make_samples(lengths, positions) if samples is None else samples
    records = {name: _record(name, shape) for name, shape in (hooks or {"resid_post.2": 8}).items()}
    rows = {name: [] for name in records}
    for name, hook in records.items():
        first = 0
        for sample in samples:
            fixed = 1 if positions == "mean" else (rows_per_sample or {}).get(name)
            count = fixed or len(_special_rows(sample))
            rows[name].append(values(name, first, count, hook.width))
            first += count
    train = len(samples) - validation
    splits = {"train": range(train)} | ({"validation": range(train, len(samples))} if validation else {})
    plan = _plan(samples, records, positions, lanes, splits, tokenizer)
    folder = open_folder(str(url), options)
    folder.create(PLAN_PATH, plan.to_bytes())
    for split, members in splits.items():
        for number, part in enumerate(np.array_split(members, lanes)):
            lane = LaneId(split, number)
            cuts = [part[i : i + per_shard] for i in range(0, len(part), per_shard)]
            for n, cut in enumerate(cuts):
                captured = [(samples[i], {name: rows[name][i] for name in rows}) for i in cut]
                _write_shard(folder, plan, ShardId(lane, n), captured)
            counts = LaneCounts(docs=sum(len(samples[i].json["docs"]) for i in part), exhausted=True)
            if finish:
                end = LaneEnd(fingerprint=plan.fingerprint, shards=len(cuts), counts=counts)
                folder.create(lane.end_path, end.to_bytes())
    if finish:
        merge(folder, plan)
    return Written(str(url), samples, rows)


def encode(hook, rows):
    """A hook's members from float32 rows, in the order of `hook.members`."""
    kind, _, k = hook.store.partition(":")
    if kind == "bfloat16":
        return [(rows.view(np.uint32) >> 16).astype(np.uint16)]
    if kind == "int8":
        scale = np.maximum.reduceat(np.abs(rows), range(0, hook.width, INT8_GROUP), axis=1) / 127
        spread = np.repeat(np.where(scale > 0, scale, 1), INT8_GROUP, axis=1)[:, : hook.width]
        return [np.rint(rows / spread).astype(np.int8), scale]
    if kind == "sign":
        return [np.packbits(rows > 0, axis=-1)]
    if kind == "topk":
        order = np.argsort(-rows if hook.site == "logits" else -np.abs(rows), axis=1)[:, : int(k)]
        return [np.take_along_axis(rows, order, axis=1), order.astype(np.int32)]
    return [rows.astype(kind, copy=False)]


def _special_rows(sample):
    return sample.special if sample.positions is None else sample.special[sample.positions]


def _record(name, shape):
    width, store = shape if isinstance(shape, tuple) else (shape, "float32")
    site, _, layer = name.partition(".")
    layer = int(layer) if layer.isdigit() else None
    return HookRecord.named(
        name, store=store, width=width, module=name, side="output", site=site, layer=layer
    )


def _plan(samples, hooks, positions, lanes, splits, tokenizer):
    tokens = TokenPlan(
        tokenizer=str(tokenizer),
        revision=None,
        vocabulary="0" * 32,
        vocab_size=VOCABULARY,
        special_ids=[BOS],
        length=max(sample.length for sample in samples),
        mode="pack",
    )
    volume = Volume(sequences=0, tokens=0, rows=0, json_bytes=0, exact=False)
    return Plan(
        distcap="0",
        fingerprint="0" * 32,
        job={"seed": 42, "data": {"source": ["notes.jsonl"]}},
        positions=positions,
        hooks=hooks,
        data=DataPlan(
            lanes=[Lane()] * lanes,
            tokens=tokens if samples[0].tokens is not None else None,
            volumes=dict.fromkeys(splits, volume),
        ),
        limits=ShardLimits(bytes=2**40, tokens=2**40, sequences=2**40),
        estimate=Estimate(
            sequences=0, tokens=0, shards=0, bytes=0, record_bytes=0, weight_bytes=0, exact=False
        ),
    )


def _write_shard(folder, plan, shard, captured):
    by_token = captured[0][0].tokens is not None and plan.positions != "mean"
    members, statistics = [{} for _ in captured], {}
    for name, hook in plan.hooks.items():
        encoded = [encode(hook, rows[name]) for _, rows in captured]
        for of_sample, arrays in zip(members, encoded, strict=True):
            of_sample.update(zip(hook.members, arrays, strict=True))
        stored = np.concatenate([decode(hook, arrays) for arrays in encoded])
        special = np.zeros(len(stored), bool)
        if by_token:
            special = np.concatenate([_special_rows(sample) for sample, _ in captured])
        for group, chosen in (("content", ~special), ("special", special)):
            if chosen.any() and hook.site != "logits":
                statistics[name, group] = Moments.of(stored[chosen])
    writer = ShardWriter(folder, plan, shard, None, 0)
    try:
        writer.add(zip([sample for sample, _ in captured], members, strict=True))
        writer.commit(statistics)
    finally:
        writer.discard()
