"""What an all-layer pass asks of torch. These are counts, so they need no GPU and no quiet machine."""

from unittest import mock

import numpy as np

from benchmarks.race import judge
from distcap.model.capture.batching import gpu_batch_tokens
from distcap.model.kernels import attention, catalogue, varlen_attention
from tests.support.dispatch import count_pass
from tests.support.models import job_for, save_family, started, token_sample

HOOKS = ["mlp_in.*", {"site": "mlp_gate.*", "store": "sign"}]
# Llama 3.2 3B, 32 times narrower. A GPU's counts depend on the widths' ratios alone.
SHAPE = {"num_hidden_layers": 28, "hidden_size": 96, "intermediate_size": 256, "max_position_embeddings": 512}


def c4_like_shards(count=8, tokens=2500):
    lengths = iter(np.random.default_rng(0).lognormal(5.6, 1, 1000).clip(20, 512).astype(int).tolist())
    shards = [[]]
    while len(shards) <= count:
        length = next(lengths)
        if sum(sample.length for sample in shards[-1]) + length > tokens:
            shards.append([])
        shards[-1].append(token_sample(length, length, slice(1, None)))
    return shards[:count]


def all_layers(folder):
    print("\nThe C4 job's hooks on 28 blocks, shards of 2,500 tokens, by an H100's rules on the meta device")
    save_family("Llama", folder, **SHAPE)
    shards, run = c4_like_shards(), {"batch_tokens": gpu_batch_tokens(8192, 2, 74 * 10**9)}
    job = job_for({"name": folder, "dtype": "bfloat16"}, HOOKS, positions="content", run=run)
    for_cpus = dict.fromkeys(["packed weights", "float32 matmul fallback"], lambda *_: False)
    with mock.patch.dict(catalogue.OPTIMISATIONS, for_cpus), started(job, shards[0]) as (capturer, _):
        hooked = capturer.hooked
        hooked.device = hooked.model.to("meta").device
        attention._use(hooked, varlen_attention.VarlenAttention, capturer._undo)
        with mock.patch.multiple(varlen_attention, has_varlen_kernels=bool, has_flash_kernel=bool):
            counts = [count_pass(capturer, shard) for shard in shards]
    passes, operations, ours, copies = (sum(getattr(c, name) for c in counts) for name in vars(counts[0]))
    print(f"  {operations / passes:,.0f} operations a pass, of which {ours / passes:,.0f} are ours")
    judge("tokens a pass", sum(s.length for shard in shards for s in shard) / passes, 2000, "{:,.0f}")
    judge("our part of the operations", ours / operations, 0.25, "{:.0%}", at_most=True)
    judge("copies to the host", copies / passes, 12, "{:.0f}", at_most=True)
