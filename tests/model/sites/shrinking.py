"""A tiny random model of any of transformers' types, made from its default configuration."""

import dataclasses

import torch
import transformers

from tests.support.models import VOCABULARY

LAYERS = 4
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len context_length",
    64: "mamba_d_ssm",
    48: """intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff
        dim_ff intermediate_size_mlp dense_intermediate_size feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim word_embed_proj_dim embedding_size embedding_dim lru_width
        index_n_heads input_embedding_size output_embedding_size attention_hidden_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank index_head_dim
        mamba_chunk_size chunk_size attention_chunk_size""",
    8: """head_dim d_head kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim laurel_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_n_heads mamba_num_heads mamba_d_head
        mamba_head_dim mamba_d_state ssm_state_size state_size hidden_size_per_layer_input swa_head_dim""",
    12: "index_topk",
    6: "sliding_window sliding_window_size window_size attention_window_size",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads rotary_dim
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads zero_expert_num swa_num_attention_heads num_blocks
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers""",
    2: """num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k top_k_experts o_groups
        swa_num_key_value_heads attn_layer_period expert_layer_period""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset
        expert_layer_offset n_shared_experts index_kv_heads""",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
# An indexer with few heads scores many tokens 0, and which of those it picks depends on the batch.
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= {"initializer_range": 0.1, "init_std": 0.1}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_experts",
    "n_group",
    "topk_group",
    "n_shared_experts",
    "index_n_heads",
    "index_kv_heads",
    "index_head_dim",
)
"""Some defaults leave these out, and their models cannot do without."""

_MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
_GEMMA_4 = {
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
            for kind in ("full_attention", "sliding_attention")
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"attention_out_multiplier": 0.7, "ssm_out_multiplier": 0.4, "mlp_multipliers": [0.9, 0.8]},
    "gemma3n_text": _GEMMA_4 | {"intermediate_size": 48},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MIXED | {"residual_multiplier": 0.3},
    "hunyuan_v1_moe": {"num_experts": 4},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
    },
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    "rwkv": {"rescale_every": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_dt_rank": 4,
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
"""What the rules above do not get right, by the type of the configuration."""


def tiny_settings(default):
    given = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    layers = getattr(default, "num_hidden_layers", None)
    by_layer = {
        name: value for name, value in given.items() if isinstance(value, list) and len(value) == layers
    }
    # The first layer of each kind, so that a hybrid stays one.
    kinds = [repr(values) for values in zip(*by_layer.values(), strict=True)]
    chosen = sorted(sorted(range(len(kinds)), key=lambda i: kinds.index(kinds[i]) != i)[:LAYERS])
    settings = {name: [values[i] for i in chosen] for name, values in by_layer.items()}
    for name, value in given.items():
        if name in by_layer:
            if name in _SMALL:
                settings[name] = [_SMALL[name]] * LAYERS
        elif isinstance(value, transformers.PreTrainedConfig):
            settings[name] = tiny_settings(value) | {"model_type": value.model_type}
        elif name in _SMALL and (type(value) in (int, float) or (value is None and name in _NEEDED)):
            settings[name] = _SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 1 if name == "pad_token_id" else 2
    if "num_key_value_heads" in settings and given.get("qk_rope_head_dim"):
        settings["num_key_value_heads"] = 4  # Latent attention shares no heads.
    if "is_decoder" in given:
        settings["is_decoder"] = True
    return settings | _OWN.get(default.model_type, {})


def tiny_model_of(model_type, auto=transformers.AutoModelForCausalLM, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**tiny_settings(kind()) | changes)
    with torch.device("meta"):
        weights = auto.from_config(config).num_parameters()
    assert weights < 5e6, f"{weights:,} weights are left"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and (weight.ndim == 1 or not weight.any()):
            # Gains of one and biases of zero would hide mistakes.
            weight += 0.1 * torch.randn_like(weight) * ("freq" not in name)
    model.whole_config = config
    return model
