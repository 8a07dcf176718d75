"""distcap on one GPU, beside a bare forward loop that stores nothing. The models have random weights."""

import torch
import transformers

from benchmarks.capture import PERCENT, batches, job, judge_tuning, tuned_and_plain
from benchmarks.race import Contender, judge, race
from benchmarks.texts import write_texts, write_web_texts
from distcap.job.overrides import overridden
from tests.support.jobs import save_tiny_model

# Each has its blocks up to the last hook, since no contender runs the later ones, and a small vocabulary,
# since a lookup costs the same in any. That and two rounds keep the races to minutes.
_SAME = {"vocab_size": 8192, "max_position_embeddings": 8192, "num_key_value_heads": 8}
LLAMA_8B = transformers.LlamaConfig(
    hidden_size=4096, intermediate_size=14_336, num_attention_heads=32, num_hidden_layers=16, **_SAME
)
LLAMA_3B = transformers.LlamaConfig(
    hidden_size=3072, intermediate_size=8192, num_attention_heads=24, num_hidden_layers=28, **_SAME
)
GEMMA_2B = transformers.Gemma2Config(num_hidden_layers=13, **_SAME | {"num_key_value_heads": 4})
ROUNDS = 2
AT_THE_LIMIT = 0.8


def _saved(folder, config, device):
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    name = str(save_tiny_model(folder / "model"))  # For its tokenizer; the weights are replaced.
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    torch.cuda.empty_cache()
    return name


def _bare_loop(name, config, length, device):
    block = f"model.layers.{config.num_hidden_layers - 1}"
    settings = {"name": name, "block": block, "length": length, "device": device}
    return Contender("bare early-stop loop", "loops:bare_forward", choices=batches(4, 16, 32), **settings)


def _race(title, contenders, tokens, device):
    where = torch.cuda.get_device_name() if device == "cuda" else device
    race(f"{title}, bfloat16, on {where}", contenders, tokens, tokens // 8, rounds=ROUNDS)


def _last_residual(folder, config, length, device):
    """Its hook, its job and its bare loop."""
    name, hook = _saved(folder, config, device), f"resid_post.{config.num_hidden_layers - 1}"
    settings = job(write_texts(folder), name, "bfloat16", hook, length=length) | {"run": {"device": device}}
    return hook, settings, _bare_loop(name, config, length, device)


def llama(folder, config=LLAMA_8B, device="cuda", tokens=2**19):
    hook, settings, bare = _last_residual(folder, config, 1024, device)
    ours, plain = tuned_and_plain(settings)
    compiling = overridden(settings, ["run.compile=true"])
    compiled = Contender("distcap, run.compile: true", "ours:capture", job=compiling)
    _race(f"Llama of 8B shape, {hook}, length 1,024", [ours, plain, compiled, bare], tokens, device)
    judge_tuning(ours, plain)
    judge("against the bare loop", ours.rate / bare.rate, 1.1)
    judge("with run.compile, against the bare loop", compiled.rate / bare.rate, 1.2)


def layerwise(folder, config=LLAMA_8B, device="cuda", tokens=2**20):
    hook, settings, _ = _last_residual(folder, config, 1024, device)
    resident, streamed = (
        Contender(way, "ours:capture", job=overridden(settings, [f"run.layerwise={value}"]))
        for way, value in (("resident", "false"), ("a layer at a time", "true"))
    )
    _race(f"Llama of 8B shape, {hook}, length 1,024", [resident, streamed], tokens, device)
    judge("of the resident model's speed", streamed.rate / resident.rate, 0.9, PERCENT)


def gemma(folder, config=GEMMA_2B, device="cuda", tokens=2**19):
    hook, settings, bare = _last_residual(folder, config, 1024, device)
    ours, plain = tuned_and_plain(settings)
    _race(f"Gemma 2 of 2B shape, {hook}, length 1,024", [ours, plain, bare], tokens, device)
    judge_tuning(ours, plain)
    judge("against the bare loop", ours.rate / bare.rate, 1)


def c4(folder, config=LLAMA_3B, device="cuda", tokens=2**15):
    """The hooks and lengths of configs/llama-c4-sparsity.yaml. It writes under TMPDIR, 7 GB at a time."""
    name = _saved(folder, config, device)
    source = write_web_texts(folder, transformers.AutoTokenizer.from_pretrained(name), tokens // 100)
    hooks = ["mlp_in.*", {"site": "mlp_gate.*", "store": "sign"}]
    settings = job(source, name, "bfloat16", hooks, "content", mode="truncate", length=512)
    ours, plain = tuned_and_plain(settings | {"run": {"device": device}})
    token_bytes = config.num_hidden_layers * (2 * config.hidden_size + config.intermediate_size // 8)
    sizes = {
        "array_bytes": 600 * config.hidden_size,
        "file_bytes": 2500 * token_bytes,
        "unit_bytes": token_bytes,
    }
    caches = [{"cache": cache} for cache in ("kept", "released")]
    limits = {
        "the GPU": _bare_loop(name, config, 512, device),
        "the disk": Contender("raw writes of as many bytes", "limits:raw_writes", choices=caches, **sizes),
    }
    _race("The C4 job on a Llama of 3B shape", [ours, plain, *limits.values()], tokens, device)
    judge_tuning(ours, plain)
    slower = min(limits, key=lambda limit: limits[limit].rate)
    share = ours.rate / limits[slower].rate
    judge(f"of what {slower} allows", share, AT_THE_LIMIT, PERCENT)
    print(f"  => the limit is {slower if share >= AT_THE_LIMIT else 'Python'}")
