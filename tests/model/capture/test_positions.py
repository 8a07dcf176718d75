"""Every position and pool, for hooks that share one pass, against NumPy over a plain pass."""

import json

import fsspec
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

import distcap
from distcap.errors import DistcapError
from distcap.job.schema import parse_job
from distcap.model.capture.inputs.chosen import RowPicker
from distcap.runtime.identity import identify
from distcap.runtime.rank import Rank
from distcap.runtime.signals import StopSignal
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, read_samples, shard_bytes
from tests.support.saes import latents_of, random_weights, save_saelens, save_sparsify

TEMPLATE = (
    "{% for m in messages %}<|end|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|end|>assistant\n{% endif %}"
)
SYSTEM = "the model reads each token and writes one row of numbers"  # A prefix that batches can share.
RECORDS = [
    {
        "question": f"é {question} shard",
        "answer": answer,
        "word": "shard",
        "from": 0,
        "to": 6,
        "label": number,
    }
    for number, (question, answer) in enumerate(zip(make_texts(9, 1, 6), make_texts(9, 2, 6), strict=True))
]
POSITIONS = {
    "all": "all",
    "content": "content",
    "first": "first",
    "last": "last",
    "index": -2,
    "tail": "-5:",
    "rest": "1:",
    "user": "user",
    "assistant": "assistant",
    "response": "response",
    "prompt": "prompt",
    "match": {"match": "word"},
    "span": {"span": ["from", "to"]},
}
POOLS = {
    None: lambda rows: rows,
    "mean": lambda rows: rows.mean(0, keepdims=True),
    "max": lambda rows: rows.max(0, keepdims=True),
    "last": lambda rows: rows[-1:],
}
WEIGHTS = random_weights(latents=40)
HOOKS = {f"{name}_{pool}".lower(): ("resid_post.2", name, pool) for name in POSITIONS for pool in POOLS}
OTHERS = {
    "loss_reply": ("loss", "response", None),
    "loss_mean": ("loss", "all", "mean"),
    "loss_max": ("loss", "user", "max"),
    "logits_end": ("logits", "prompt", "last"),
    "latents_max": ("latents", "response", "max"),
    "latents_tail": ("latents", "tail", None),
}


class Plain:
    """One record's tokens, positions and rows, from the model and the tokenizer alone."""

    def __init__(self, model, tokenizer, record):
        head = f"<|end|>system\n{SYSTEM}<|end|><|end|>user\n"
        asked = f"{head}{record['question']}<|end|><|end|>assistant\n"
        encoded = tokenizer(f"{asked}{record['answer']}<|end|>", return_offsets_mapping=True)
        self.tokens, (starts, ends) = np.array(encoded.input_ids), np.array(encoded.offset_mapping).T
        every, question_end = np.arange(len(starts)), len(head) + len(record["question"])

        def between(start, end):
            return every[(ends > start) & (starts < end)]

        reply = every[ends > len(asked)]
        self.positions = {
            "all": every,
            "content": every[self.tokens != 0],
            "first": every[:1],
            "last": every[-1:],
            "index": every[-2:-1],
            "tail": every[-5:],
            "rest": every[1:],
            "user": between(len(head), question_end),
            "assistant": reply[:-1],
            "response": reply,
            "prompt": every[: reply[0]],
            "span": between(len(head), len(head) + 6),
        }
        found = tokenizer.decode(self.tokens).rfind("shard")
        self.positions["match"] = between(found, found + 5)
        seen = []
        with model.model.layers[2].register_forward_hook(lambda *call: seen.append(call[2])), torch.no_grad():
            scores = model(torch.tensor(self.tokens)[None]).logits[0].log_softmax(-1).numpy()
        self.sites = {
            "resid_post.2": seen[0][0].numpy(),
            "loss": np.append(0, -scores[every[:-1], self.tokens[1:]])[:, None],
            "logits": np.sort(scores)[:, :-4:-1],
            "latents": latents_of(seen[0][0].numpy(), WEIGHTS),
        }

    def chosen(self, name, pool):
        return self.positions[name][-1 if pool == "last" else 0 :]

    def rows(self, site, name, pool):
        positions = self.positions[name]
        return POOLS[pool](
            self.sites[site][positions[positions > 0] if pool and site == "loss" else positions]
        )


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("positions"),
        transformers.AutoTokenizer.from_pretrained(tiny_model),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.15, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    save_saelens(folder / "sae", WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    return [Plain(model, tokenizer, record) for record in RECORDS]


@pytest.fixture(scope="module")
def job(folder):
    def make(output, hooks, run=None, **capture):
        keys = {
            "logits": {"site": "logits", "store": "topk:3"},
            "latents": {"site": "resid_post.2", "sae": folder / "sae"},
        }
        listed = [
            keys.get(site, {"site": site}) | {"name": hook, "positions": POSITIONS.get(name), "pool": pool}
            for hook, (site, name, pool) in hooks.items()
        ]
        return {
            "output": str(output),
            "model": {"name": folder / "model"},
            "data": {"source": folder / "a.jsonl", "shuffle": False, "lanes": 1, "keep": "label"},
            "tokens": {"chat": {"user": "question", "assistant": "answer", "system": SYSTEM}},
            "capture": {"hooks": listed, **capture},
            "shards": {"size": "900kB"},
            "run": {"threads": 1} | (run or {}),
        }

    return make


@pytest.fixture(scope="module")
def output(job, folder):
    distcap.run(job(folder / "out", HOOKS | OTHERS, positions="-5:", mask="response"))
    return folder / "out"


def assert_rows(acts, plain, hooks):
    assert len(acts) == len(plain)
    for item, expected in zip(acts, plain, strict=True):
        assert_array_equal(item["tokens"], expected.tokens)
        for hook, (site, name, pool) in hooks.items():
            rows = item[hook].values if site == "logits" else item[hook]
            assert_allclose(rows, expected.rows(site, name, pool), rtol=1e-4, atol=2e-4, err_msg=hook)


def test_each_position_and_pool_equals_numpy_over_a_plain_pass(output, plain):
    assert_rows(distcap.load(output), plain, HOOKS | OTHERS)


@pytest.mark.parametrize("run", [{}, {"optimize": False}, {"layerwise": True}], ids=str)
def test_each_engine_gives_them_where_few_rows_are_stored(job, plain, tmp_path, run):
    hooks = {name: HOOKS[name] for name in ("first_none", "tail_none", "match_max", "user_mean")}
    distcap.run(job(tmp_path, hooks, run))
    assert_rows(distcap.load(tmp_path), plain, hooks)
    if not run:
        (record,) = (json.loads(path.read_text()) for path in (tmp_path / "logs").glob("*.json"))
        assert all(word in str(record) for word in ("prefix", "last MLP"))


def test_members_hold_the_mask_and_each_hooks_positions(output, plain):
    acts = distcap.load(output)
    for sample, item, expected in zip(read_samples(output), acts, plain, strict=True):
        assert sample["mask.npy"].dtype == bool and item["mask"].dtype == torch.bool
        for mask in (sample["mask.npy"], item["mask"]):
            assert_array_equal(mask, np.isin(expected.positions["all"], expected.positions["response"]))
        assert_array_equal(sample["positions.npy"], expected.positions["tail"])
        for hook, (_, name, pool) in HOOKS.items():
            assert (f"{hook}.positions.npy" in sample) == (pool not in ("mean", "max"))
            if pool not in ("mean", "max"):
                assert_array_equal(sample[f"{hook}.positions.npy"], expected.chosen(name, pool))
                assert_array_equal(item[f"{hook}.positions"], expected.chosen(name, pool))


@pytest.mark.parametrize("hook", ["all_none", "response_none", "prompt_last", "rest_none", "user_none"])
@pytest.mark.parametrize("skip_special", [False, True])
def test_the_reader_goes_by_the_hooks_own_positions(output, plain, hook, skip_special):
    acts, (site, name, pool) = distcap.load(output), HOOKS[hook]
    rows = np.concatenate([each.rows(site, name, pool) for each in plain])
    places = np.array(
        [(i, at, each.tokens[at]) for i, each in enumerate(plain) for at in each.chosen(name, pool)]
    )
    kept = (places[:, 2] != 0) | (not skip_special)
    assert_allclose(acts.arrays(hook, skip_special=skip_special), rows[kept], atol=2e-4)
    stats = acts.stats(hook, skip_special=skip_special)
    assert stats.count == kept.sum()
    assert_allclose(stats.mean, rows[kept].mean(0), atol=2e-4)
    frame = acts.frame(hook, skip_special)
    assert_array_equal(frame[["sequence", "position", "token", "label"]], places[kept][:, [0, 1, 2, 0]])
    origin = acts.locate(len(rows) - 1, hook=hook)
    assert (origin.sequence, origin.position, origin.token) == tuple(places[-1])
    batches = acts.batches(hook, 64, skip_special=skip_special, skip_first=3, with_rows=True)
    served = np.concatenate([numbers for _, numbers in batches])
    assert sorted(served) == np.flatnonzero(kept & (places[:, 1] >= 3)).tolist()
    values, numbers = acts.top(hook, 1, skip_special)
    assert_allclose(values[:, 0], rows[kept].max(0), atol=2e-4)
    assert kept[numbers].all()


def test_hooks_line_up_only_by_position_or_by_sequence(output, plain):
    acts = distcap.load(output)
    assert acts.arrays("user_m*").shape == (len(plain), 2, 32)
    (batch,) = acts.batches(["first_none", "all_max"], shuffle=False)
    assert_allclose(batch["all_max"], acts.arrays("all_max"))
    assert acts.locate(0, hook="all_max").position is None
    assert acts.stats("all_max", skip_special=True).count == len(plain)
    for hooks, options in (
        (["tail_none", "all_none"], {}),
        (["first_none", "last_none"], {"skip_special": True}),
        (["index_none", "last_none"], {"skip_first": 1}),
    ):
        with pytest.raises(DistcapError, match="differ in their positions"):
            next(acts.batches(hooks, **options))
    with pytest.raises(DistcapError, match="pooled over positions"):
        acts.batches(["first_none", "all_max"], skip_first=1)


def test_a_loss_is_averaged_over_its_own_tokens(output, plain):
    losses = np.concatenate([each.rows("loss", "response", None) for each in plain])
    assert read_manifest(output)["measures"]["train"]["mean_loss"] == pytest.approx(losses.mean(), 1e-4)
    means = [each.rows("loss", "all", "mean") for each in plain]
    assert distcap.load(output).stats("loss_mean").mean.item() == pytest.approx(np.mean(means), 1e-4)


@pytest.mark.slow
def test_the_commands_take_such_an_output(output, tmp_path):
    for command in (
        ["verify", output, "--recompute", 2],
        ["report", output, "--to", tmp_path / "report.html"],
        ["export", output, "--format", "datasets", "--hook", "user_none", "--to", tmp_path / "exported"],
    ):
        done = commands.distcap(*command)
        assert done.returncode == 0, done.stderr
    assert "for the max row" in commands.distcap("show", output, "--hook", "user_max").stdout
    assert "«" in (shown := commands.distcap("show", output, "--hook", "match_last", "--top", 1).stdout)
    assert shown.split("«")[1].split("»")[0].strip() in "shard"


def test_the_plan_knows_the_size_and_a_rerun_the_cuts(job, output, tmp_path):
    manifest, plan = read_manifest(output), json.loads((output / "job.json").read_text())
    assert plan["estimate"]["bytes"] == pytest.approx(manifest["totals"]["train"]["bytes"], 0.01)
    assert len(manifest["shards"]) > 1 and all(shard["bytes"] <= 900_000 for shard in manifest["shards"])
    before = shard_bytes(output)
    (output / manifest["shards"][-1]["path"]).unlink()
    distcap.run(job(output, HOOKS | OTHERS, positions="-5:", mask="response"))
    assert shard_bytes(output) == before


@pytest.mark.parametrize(
    ("capture", "number"),
    [
        ({"positions": "assistant"}, 1),
        ({"positions": "content", "pool": "mean"}, 1),
        ({"pool": "last"}, 1),
        ({"pool": "mean"}, 2),
        ({"mask": "last"}, 2),
    ],
    ids=str,
)
def test_the_format_rises_only_where_the_first_release_would_misread(job, tmp_path, capture, number):
    distcap.run(job(tmp_path, {"h": ("resid_pre.0", None, None)}, {"optimize": False}, **capture))
    manifest = read_manifest(tmp_path)
    assert manifest["format"] == json.loads((tmp_path / "job.json").read_text())["format"] == number
    if number == 1:
        assert manifest["positions"] in ("assistant", "mean", "last") and "pool" not in manifest
        assert read_samples(tmp_path)[0]["json"].keys() == {"docs"}


def test_a_later_job_finds_the_marks_in_its_source(job, output, plain, tmp_path):
    hooks = {name: HOOKS[name] for name in ("prompt_mean", "span_none", "assistant_last")}
    later = {"data": {"source": str(output)}, "tokens": {}}
    distcap.run(job(tmp_path / "a", hooks) | later)
    assert_rows(distcap.load(tmp_path / "a"), plain, hooks)
    with pytest.raises(DistcapError, match=r"does not record which tokens are .match: answer."):
        distcap.run(job(tmp_path / "b", hooks, mask={"match": "answer"}) | later)


def test_a_sequence_in_which_one_hook_finds_no_token_is_dropped(job, plain, tmp_path):
    shortest = min(len(each.tokens) for each in plain)
    settings = job(
        tmp_path, {"a": ("resid_pre.0", None, None), "b": ("resid_pre.0", None, None)}, {"optimize": False}
    )
    settings["capture"]["hooks"][1]["positions"] = shortest
    distcap.run(settings)
    long_enough = [number for number, each in enumerate(plain) if len(each.tokens) > shortest]
    assert distcap.load(tmp_path).column("label", hook="b").tolist() == long_enough
    assert read_manifest(tmp_path)["dropped"]["no_positions"] == len(plain) - len(long_enough)


def test_capture_and_stream_take_them_too(job, folder, plain):
    settings = job("", {"h": ("resid_post.2", "response", None)}, positions="first")
    acts = distcap.capture(
        folder / "model", RECORDS, "resid_post.2", positions="response", pool="max", tokens=settings["tokens"]
    )
    assert_rows(acts, plain, {"resid_post.2": ("resid_post.2", "response", "max")})
    del settings["output"]
    served = torch.cat(list(distcap.stream(settings, 16, skip_special=True))).numpy()
    expected = np.concatenate([each.rows("resid_post.2", "assistant", None) for each in plain])
    assert_allclose(np.sort(served, 0), np.sort(expected, 0), atol=2e-4)
    with pytest.raises(DistcapError, match="differ in their positions"):
        next(distcap.stream(job("unused", {name: HOOKS[name] for name in ("tail_none", "rest_none")})))


def test_hooks_that_compare_with_a_splice_take_their_own_tokens(job, folder, plain, tmp_path):
    hooks = {
        "a": ("base_loss", "user", None),
        "b": ("base_loss", "response", "mean"),
        "c": ("kl", "user", None),
    }
    settings = job(tmp_path, hooks)
    settings["model"]["splice"] = {"site": "resid_post.1", "sae": folder / "sae"}
    distcap.run(settings)
    assert_rows(distcap.load(tmp_path), plain, {name: ("loss", *hooks[name][1:]) for name in "ab"})
    assert (distcap.load(tmp_path).arrays("c") > 0).all()


def test_what_cannot_be_stored_is_refused(job, tmp_path):
    with pytest.raises(DistcapError, match="logits cannot be pooled"):
        distcap.run(job(tmp_path, {"h": ("logits", "user", "max")}))
    with pytest.raises(DistcapError, match="names the job's mask"):
        distcap.run(job(tmp_path, {"mask": ("resid_pre.0", None, None)}, mask="user"))


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_a_pool_hides_no_nan_and_adds_in_float32(pool):
    rows = torch.tensor([[256, 1]] + [[1, 1]] * 98 + [[1, np.nan]], dtype=torch.bfloat16)
    (pooled,) = RowPicker(np.arange(100), [100], pool)(rows).values
    assert pooled[0].item() == pytest.approx(3.55 if pool == "mean" else 256) and pooled[1].isnan()


@pytest.mark.slow
def test_the_mean_over_all_is_a_sentence_transformers_embedding():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Où est le café? 🙂", *make_texts(3)]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    weights = inputs["attention_mask"][..., None]
    acts = distcap.capture(name, texts, "resid_post.5", pool="mean")
    assert_allclose(acts.arrays("resid_post.5"), (states * weights).sum(1) / weights.sum(1), atol=1e-5)


def test_a_table_is_not_given_for_hooks_at_different_tokens(output):
    acts = distcap.load(output)
    assert acts.column("label", hook="user_[lm]a*").tolist() == list(range(len(RECORDS)))
    for ask in (acts.frame, lambda hooks: acts.locate(0, hook=hooks)):
        with pytest.raises(DistcapError, match="differ in their positions"):
            ask("[fl]*st_none")


def test_the_ends_of_a_packed_sequence_share_no_label(job, tmp_path):
    settings = job(tmp_path, {name: ("resid_pre.0", name, None) for name in ("first", "last")})
    settings["tokens"] |= {"mode": "pack", "length": 200}
    distcap.run(settings)
    acts = distcap.load(tmp_path)
    assert acts.column("label", hook="first")[0] < acts.column("label", hook="last")[0]
    with pytest.raises(DistcapError, match="differ in their positions"):
        acts.column("label")


def test_planning_warns_of_a_pool_that_the_saes_own_k_would_cut(job, plain, tmp_path, caplog):
    settings = job(tmp_path / "cut", {"pooled": ("latents", "response", "mean")})
    (hook,) = settings["capture"]["hooks"]
    hook["sae"] = save_sparsify(tmp_path / "sae", WEIGHTS, k=4)
    distcap.run(settings)
    assert "'pooled' keeps only the 4 largest" in caplog.text and "topk:40" in caplog.text
    assert read_manifest(tmp_path / "cut")["latents"]["train"]["pooled"]["rows_over_k"] > 0
    caplog.clear()
    hook["store"] = "topk:40"
    distcap.run(settings | {"output": str(tmp_path / "whole")})
    assert "keeps only" not in caplog.text
    assert read_manifest(tmp_path / "whole")["latents"]["train"]["pooled"]["rows_over_k"] == 0


@pytest.mark.slow
def test_three_ranks_on_s3_store_each_hooks_own_rows(job, plain, bucket, tmp_path):
    hooks = {name: HOOKS[name] for name in ("response_none", "first_none", "match_max", "user_last")}
    one, three = (job(url, hooks, mask="prompt") for url in (tmp_path, f"{bucket}/three"))
    one["shards"] = three["shards"] = {"size": "40kB"}
    distcap.run(one)
    for share in (2, 0, 1):
        Rank(parse_job(three), identify({}, task=f"{share}/3"), StopSignal()).run()
    acts, local = distcap.load(three["output"]), distcap.load(tmp_path)
    assert_rows(acts, plain, hooks)
    assert len(read_manifest(tmp_path)["shards"]) >= 3
    assert json.loads(fsspec.open(f"{bucket}/three/manifest.json").open().read()) == read_manifest(tmp_path)
    positions = np.concatenate([each.positions["assistant"] for each in plain])
    assert_array_equal(acts.frame("response_none", skip_special=True)["position"], positions)
    for hook in hooks:
        assert acts.frame(hook).equals(local.frame(hook))
        assert_array_equal(acts.stats(hook).mean, local.stats(hook).mean)


def test_hooks_on_plain_arrays_have_pools_of_their_own():
    torch.manual_seed(0)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 4)), torch.randn(5, 6, 3)
    rows, arrays = model(inputs).detach().numpy(), {"kind": "arrays"}
    hooks = [{"module": "0", "name": str(pool).lower(), "pool": pool} for pool in (None, "mean", "max")]
    acts = distcap.capture(model, inputs, hooks, data=arrays)
    for name, expected in {"none": rows.reshape(-1, 4), "mean": rows.mean(1), "max": rows.max(1)}.items():
        assert_allclose(acts.arrays(name), expected, atol=1e-6)
        assert_allclose(acts.stats(name).mean, expected.mean(0), atol=1e-6)
        assert_array_equal(acts.frame(name)["sequence"], np.repeat(range(5), len(expected) // 5))
    with pytest.raises(DistcapError, match="last needs tokens"):
        distcap.capture(model, inputs, {"module": "0", "pool": "last"}, data=arrays)
