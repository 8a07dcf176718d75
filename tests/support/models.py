"""Tiny random models of many families, and each site worked out by hand from a model's own submodules."""

import contextlib
import copy
import functools

import numpy as np
import torch
import transformers

from distcap.format.plan.hooks import decode
from distcap.format.shard.sample import Sample
from distcap.job.schema import parse_job
from distcap.model.capturer import Capturer
from distcap.model.loading.placement import LocalRank
from distcap.model.planning import pin_model, plan_hooks

VOCABULARY = 97
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
_SIZE = _IDS | {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
_DENSE = _SIZE | {"intermediate_size": 44, "max_position_embeddings": 300, "initializer_range": 0.2}
_GROUPED = _DENSE | {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 8, "sliding_window": 5}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = _GROUPED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_T5 = _IDS | {"d_model": 24, "d_kv": 8, "d_ff": 44, "num_layers": 3, "num_heads": 4}

FAMILIES = {
    "GPT-2": ("GPT2LMHeadModel", _SIZE | {"initializer_range": 0.2}),
    "GPT-NeoX": ("GPTNeoXForCausalLM", _DENSE | {"hidden_size": 32}),
    "OPT": ("OPTForCausalLM", _SIZE | {"ffn_dim": 44, "word_embed_proj_dim": 24, "init_std": 0.2}),
    "Llama": ("LlamaForCausalLM", _GROUPED),
    "Mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 5}),
    "Qwen 2": ("Qwen2ForCausalLM", _GROUPED),
    "Qwen 3": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 8}),
    "Gemma 2": (
        "Gemma2ForCausalLM",
        _GEMMA
        | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.1, "attn_implementation": "eager"},
    ),
    "Gemma 3": ("Gemma3ForCausalLM", _GEMMA),
    "Gemma 3, multimodal": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA, "vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "Phi-3": ("Phi3ForCausalLM", _GROUPED),
    "OLMo 2": ("Olmo2ForCausalLM", _GROUPED),
    "Granite": ("GraniteForCausalLM", _GROUPED | {"residual_multiplier": 0.3, "logits_scaling": 4.0}),
    "Mixtral": ("MixtralForCausalLM", _GROUPED | {"num_local_experts": 5}),
    "Qwen 2 MoE": ("Qwen2MoeForCausalLM", _EXPERTS | {"shared_expert_intermediate_size": 20}),
    "Qwen 3 MoE": ("Qwen3MoeForCausalLM", _EXPERTS),
    "BERT": ("BertModel", _DENSE),
    "RoBERTa": ("RobertaModel", _DENSE),
    "T5 encoder": ("T5EncoderModel", _T5),
    "T5 1.1 encoder": ("T5EncoderModel", _T5 | {"feed_forward_proj": "gated-gelu"}),
}


def save_family(family, folder, **changes):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(settings | changes))).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms of all ones and biases of all zeros would hide mistakes.
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def token_sample(length, ordinal=0, positions=None):
    """Its first token is special, and so is every seventh."""
    tokens = np.random.default_rng(ordinal).integers(3, VOCABULARY, length).astype(np.int32)
    doc = {"file": "notes.txt", "byte": 0, "row": ordinal, "offset": 0, "start": 0, "end": length}
    chosen = None if positions is None else np.arange(length, dtype=np.int32)[positions]
    return Sample(ordinal, tokens, {"docs": [doc | {"columns": {}}]}, np.arange(length) % 7 == 0, chosen)


def job_for(model, hooks, *, run=None, kind="auto", **capture):
    return parse_job(
        {
            "output": "unused",
            "data": {"source": "demo", "kind": kind},
            "model": model if isinstance(model, dict) else {"name": model},
            "capture": {"hooks": hooks, **capture},
            "run": {"threads": 1, "device": "cpu"} | (run or {}),
        }
    )


@contextlib.contextmanager
def started(job, samples):
    """A capturer after its trial, with the hooks' records."""
    plan = pin_model(job)
    hooks = plan_hooks(job, plan, samples[0]).hooks
    with contextlib.closing(Capturer(job, plan, hooks, LocalRank())) as capturer:
        capturer.trial(samples)
        yield capturer, hooks


def members_from(capturer, samples):
    found = {}
    for batch in capturer.capture(samples):
        found |= dict(zip(batch.indices, batch.wait().members, strict=True))
    return [found[index] for index in range(len(samples))]


def captured(job, samples):
    """For each sample, each hook's decoded rows."""
    with started(job, samples) as (capturer, hooks):
        return [
            {name: decode(hook, [members[m] for m in hook.members]) for name, hook in hooks.items()}
            for members in members_from(capturer, samples)
        ]


def worst_error(found, expected):
    expected = np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1.0 if expected.shape[1] == 1 else 1e-9)
    return (np.linalg.norm(found - expected, axis=1) / sizes).max()


def _first(output):
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def plain_sites(model, tokens, layer):
    """Every site that the model has, from one unbatched pass and the block's own submodules."""
    kind = model.config.get_text_config().model_type
    path, recipe = _RECIPES.get(kind, ("layers", _llama))
    trunk = model.encoder if kind in ("bert", "roberta", "t5") else model.get_decoder()
    trunk = getattr(trunk, "base_model", trunk)
    block = getattr(trunk, path)[layer]
    given, made = {}, {}

    def keep(module, args, output):
        given[module], made[module] = args[0] if args else None, output

    with contextlib.ExitStack() as hooks:
        for module in block.modules():
            hooks.enter_context(module.register_forward_hook(keep))
        ids = torch.tensor(tokens, dtype=torch.long)[None]
        output = model(input_ids=ids, output_hidden_states=True)
    sites = {"resid_pre": given[block], "resid_post": _first(made[block])} | recipe(
        block, given[block], given
    )
    sites = {f"{site}.{layer}": rows.reshape(len(tokens), -1) for site, rows in sites.items()}
    if kind not in ("bert", "roberta"):
        sites["final_norm"] = output.hidden_states[-1][0]
    if "logits" in output:
        sites["logits"] = output.logits[0].log_softmax(-1)
        losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="none")
        sites["loss"] = torch.cat([torch.zeros(1), losses])[:, None]
    return {name: rows.numpy() for name, rows in sites.items()}


def _attention(q, k, v, z):
    return {"attn_q": q, "attn_k": k, "attn_v": v, "attn_z": z}


def _mlp(x, gate, activation, up=None):
    sites = {"mlp_in": x, "mlp_gate": gate, "mlp_act": activation(gate), "mlp_hidden": activation(gate)}
    return sites if up is None else sites | {"mlp_up": up, "mlp_hidden": activation(gate) * up}


def _ungated(x, attn_out, norm, up, activation, down):
    h = norm(x + attn_out)
    sums = {"attn_out": attn_out, "resid_mid": x + attn_out, "mlp_out": down(activation(up(h)))}
    return _mlp(h, up(h), activation) | sums


def _gpt2(block, x, given):
    z, mlp = given[block.attn.c_proj], block.mlp
    sites = _attention(*block.attn.c_attn(block.ln_1(x)).chunk(3, -1), z)
    return sites | _ungated(x, block.attn.c_proj(z), block.ln_2, mlp.c_fc, mlp.act, mlp.c_proj)


def _opt(block, x, given):
    a, h = block.self_attn, block.self_attn_layer_norm(x)
    sites = _attention(a.q_proj(h), a.k_proj(h), a.v_proj(h), given[a.out_proj])
    parts = (block.final_layer_norm, block.fc1, block.activation_fn, block.fc2)
    return sites | _ungated(x, a.out_proj(given[a.out_proj]), *parts)


def _neox(block, x, given):
    a, mlp, h = block.attention, block.mlp, block.post_attention_layernorm(x)
    by_head = a.query_key_value(block.input_layernorm(x)).unflatten(-1, (-1, 3, a.head_size))
    sites = _attention(*by_head.unbind(-2), given[a.dense]) | _mlp(h, mlp.dense_h_to_4h(h), mlp.act)
    return sites | {"attn_out": a.dense(given[a.dense]), "mlp_out": mlp(h)}


def _bert(block, x, given):
    a, z, up = block.attention, given[block.attention.output.dense], block.intermediate
    h = a.output(z, x)
    return _attention(a.self.query(x), a.self.key(x), a.self.value(x), z) | _mlp(
        h, up.dense(h), up.intermediate_act_fn
    )


def _t5(block, x, given):
    a, h, mlp = block.layer[0].SelfAttention, block.layer[0].layer_norm(x), block.layer[1].DenseReluDense
    sites = _attention(a.q(h), a.k(h), a.v(h), given[a.o]) | {"attn_out": a.o(given[a.o])}
    h = block.layer[1].layer_norm(x + sites["attn_out"])
    inner = _mlp(h, mlp.wi(h), mlp.act) if hasattr(mlp, "wi") else _mlp(h, mlp.wi_0(h), mlp.act, mlp.wi_1(h))
    return sites | inner | {"resid_mid": x + sites["attn_out"], "mlp_out": mlp(h)}


def _llama(block, x, given):
    part = functools.partial(getattr, block)
    a, mlp, same = block.self_attn, block.mlp, torch.nn.Identity()
    h, z = part("input_layernorm", same)(x), given[a.o_proj]
    if hasattr(a, "qkv_proj"):
        sites = _attention(*a.qkv_proj(h).split([24, 12, 12], -1), z)
    else:
        sites = _attention(a.q_proj(h), a.k_proj(h), a.v_proj(h), z)
    # The same name is a norm after attention in Gemma and OLMo 2, and before the MLP elsewhere.
    after, before = same, block.post_attention_layernorm
    if hasattr(block, "post_feedforward_layernorm"):
        after, before = before, part("pre_feedforward_layernorm", same)
    scale = part("residual_multiplier", 1)
    attn_out = after(a.o_proj(z)) * scale
    h = before(x + attn_out)
    mlp_out = part("post_feedforward_layernorm", same)(mlp(h)) * scale
    sites |= {"attn_out": attn_out, "resid_mid": x + attn_out, "mlp_out": mlp_out}
    if hasattr(mlp, "experts"):
        return sites | {"mlp_in": h, "router": h @ mlp.gate.weight.T}
    if hasattr(mlp, "gate_up_proj"):
        gate, up = mlp.gate_up_proj(h).chunk(2, -1)
        return sites | _mlp(h, gate, mlp.activation_fn, up)
    return sites | _mlp(h, mlp.gate_proj(h), mlp.act_fn, mlp.up_proj(h))


_RECIPES = {
    "gpt2": ("h", _gpt2),
    "gpt_neox": ("layers", _neox),
    "opt": ("layers", _opt),
    "bert": ("layer", _bert),
    "roberta": ("layer", _bert),
    "t5": ("block", _t5),
}
