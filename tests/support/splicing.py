"""Fixtures for the tests of splicing and of adapting to a splice."""

import pytest
import torch
import transformers

from tests.support.saes import save_lossy

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}


@pytest.fixture(scope="session")
def tiny(tiny_model, tmp_path_factory):
    """By family, a folder with a random model whose weights are large enough for its blocks to matter."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    folders = {}

    def folder_of(family):
        if family not in folders:
            sizes = {
                "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 2},
                "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 2},
                "gemma2": _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "final_logit_softcapping": 2.0},
                "mixtral": _SIZES | {"num_key_value_heads": 2, "num_local_experts": 2},
            }.get(family, _SIZES)
            tokens = {
                "vocab_size": len(tokenizer),
                "bos_token_id": 0,
                "eos_token_id": 0,
                "pad_token_id": None,
            }
            config = transformers.AutoConfig.for_model(family, initializer_range=0.15, **tokens, **sizes)
            torch.manual_seed(0)
            folders[family] = str(tmp_path_factory.mktemp(family))
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folders[family])
            tokenizer.save_pretrained(folders[family])
        return folders[family]

    return folder_of


@pytest.fixture(scope="session")
def lossy_sae(tmp_path_factory):
    return save_lossy(tmp_path_factory.mktemp("lossy-sae"))
