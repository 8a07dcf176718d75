"""SAELens and nnsight, which run in the peers' environment."""

import time

import torch

from benchmarks.contenders.loops import packed, read_texts, save


def saelens(dtype, source, layer, length):
    import datasets
    from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

    dataset = datasets.Dataset.from_dict({"text": read_texts(source)})
    routes = {
        "AutoModelForCausalLM": ("openai-community/gpt2", f"transformer.h.{layer}"),
        "TransformerBridge": ("openai-community/gpt2", f"blocks.{layer}.hook_resid_post"),
    }

    def run(folder, amount, batch, via):
        began = time.perf_counter()
        name, hook = routes[via]
        stored = "float32" if dtype == "float32" else "float16"  # Its cache has no bfloat16.
        config = CacheActivationsRunnerConfig(
            dataset_path="local",
            model_name=name,
            model_class_name=via,
            model_from_pretrained_kwargs={"dtype": getattr(torch, dtype)},
            model_batch_size=batch,
            hook_name=hook,
            d_in=768,
            context_size=length,
            training_tokens=amount,
            dtype=stored,
            device="cpu",
            shuffle=False,
            new_cached_activations_path=str(folder / "cache"),
            # It always fills a whole buffer, so this keeps it from doing more than it is asked.
            buffer_size_gb=(amount + 1) * 768 * getattr(torch, stored).itemsize / 1e9,
        )
        runner = CacheActivationsRunner(config, override_dataset=dataset)
        loaded = time.perf_counter()
        tokens = len(runner.run()) * length
        return {"amount": tokens, "seconds": time.perf_counter() - loaded, "start_up": loaded - began}

    return run


def nnsight(dtype, source, layer, length):
    from nnsight import LanguageModel

    model = LanguageModel(
        "openai-community/gpt2", dtype=getattr(torch, dtype), device_map="cpu", dispatch=True
    )
    texts = read_texts(source)

    def forward(ids):
        with torch.no_grad(), model.trace(ids, use_cache=False) as tracer:
            output = model.transformer.h[layer].output.save()
            tracer.stop()
        return output[0] if isinstance(output, tuple) else output

    def run(folder, amount, batch):
        sequences = packed(model.tokenizer, texts, amount, length)
        for number, ids in enumerate(sequences.split(batch)):
            save(folder / f"{number}.npy", forward(ids))
        return sequences.numel()

    return run


def saelens_live(name, layer, source, length, sequences, batch_size):
    """Credited with every row that it computes, served or not. Channel 0 is given each row's sequence."""
    import datasets
    from sae_lens import ActivationsStore
    from sae_lens.load_model import load_model

    hooks = {
        "AutoModelForCausalLM": f"transformer.h.{layer}",
        "TransformerBridge": f"blocks.{layer}.hook_resid_post",
    }
    models = {via: load_model(via, name, "cpu", hook_names=[hook]) for via, hook in hooks.items()}
    dataset = datasets.Dataset.from_dict({"text": read_texts(source)})

    def run(folder, amount, batch, via):
        store = ActivationsStore(
            model=models[via],
            dataset=dataset,
            streaming=False,
            hook_name=hooks[via],
            hook_head_index=None,
            context_size=length,
            d_in=768,
            n_sequences_in_buffer=min(sequences, amount // length),
            total_training_tokens=amount,
            store_batch_size_prompts=batch,
            train_batch_size_tokens=batch_size,
            prepend_bos=True,
            normalize_activations="none",
            device=torch.device("cpu"),
            dtype="float32",
        )
        compute, computed, mixed = store.get_activations, [], []

        def numbered(tokens):
            rows = compute(tokens)
            rows[..., 0] = torch.arange(len(computed), len(computed) + len(rows))[:, None]
            computed.extend(len(sequence) for sequence in rows)
            return rows

        store.get_activations, began = numbered, time.perf_counter()
        while sum(computed) < amount:
            mixed.append(len(next(store)[:, 0].unique()))
        seconds = time.perf_counter() - began
        return {"amount": sum(computed), "seconds": seconds, "mixed": sum(mixed) / len(mixed)}

    return run
