"""Responses are those of transformers' `generate`, and their rows those of a plain pass."""

import numpy as np
import pytest
import torch
import transformers

import distcap
from distcap.model.generation.generator import Generator
from tests.support.generating import END_IDS, WIDTH, changing, generated, output_of, save_writer
from tests.support.jobs import make_texts
from tests.support.models import worst_error
from tests.support.saes import save_lossy

PROMPTS = make_texts(8, longest=24)
NEW = 12
SLOW = ("GPT-NeoX", "OPT", "Mistral", "Qwen 3", "Gemma 2", "Gemma 3", "Phi-3", "Granite", "Mixtral")


def respond(source, prompts=PROMPTS, hooks="resid_post.0", generation=(), **job):
    job["run"] = {"threads": 1} | job.get("run", {})
    generation = {"max_new_tokens": NEW, **dict(generation)}
    return distcap.capture(source, prompts, hooks, generation=generation, **job)


def tokens_of(acts):
    return [item["tokens"].tolist() for item in acts]


def greedy(model, tokenizer, prompts=PROMPTS, /, **options):
    return [generated(model, tokenizer(prompt).input_ids, NEW, **options) for prompt in prompts]


@pytest.mark.parametrize(
    "family", ["GPT-2", "Llama", *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW)]
)
def test_greedy_responses_are_those_of_generate(writer, family, caplog):
    folder, model, tokenizer = writer(family)
    # So few tokens a batch that long prompts go in a few columns at a time.
    acts = respond(folder, run={"batch_tokens": 128})
    assert tokens_of(acts) == greedy(model, tokenizer)
    assert "which is slower" not in caplog.text


def test_a_sample_holds_the_responses_start_text_ending_and_rows(writer):
    _, model, tokenizer = writer("Llama")
    hooks = [{"site": "resid_post.1", "positions": "response"}, {"site": "resid_post.0", "positions": "last"}]
    acts = respond(model, hooks=hooks, capture={"mask": "prompt"})
    assert {item["response"]["finish"] for item in acts} == {"eos", "length"}
    for item, prompt, tokens in zip(acts, PROMPTS, greedy(model, tokenizer), strict=True):
        start, ended = len(tokenizer(prompt).input_ids), tokens[-1] in END_IDS
        text = tokenizer.decode(tokens[start : len(tokens) - ended])
        assert item["response"] == {"start": start, "text": text, "finish": "eos" if ended else "length"}
        assert item["mask"].tolist() == [position < start for position in range(len(tokens))]
        first, second = (output_of(model, block, tokens) for block in model.model.layers[:2])
        assert worst_error(item["resid_post.1"].numpy(), second[start:]) < 1e-4
        assert worst_error(item["resid_post.0"].numpy(), first[-1:]) < 1e-4


def test_a_stop_string_ends_a_response_and_is_left_out_of_its_text(writer):
    _, model, tokenizer = writer("Llama")
    unstopped = [item["response"]["text"] for item in respond(model)]
    stop = ["e", max(unstopped, key=len).replace("\ufffd", "e")[3:8]]
    acts = respond(model, generation={"stop": stop})
    assert tokens_of(acts) == greedy(model, tokenizer, stop_strings=stop, tokenizer=tokenizer)
    assert "stop" in [item["response"]["finish"] for item in acts]
    for item, whole in zip(acts, unstopped, strict=True):
        assert item["response"]["text"] == min((whole.partition(string)[0] for string in stop), key=len)


def test_the_checkpoints_penalty_and_suppressed_tokens_apply(tiny_model, tmp_path, caplog):
    decoding = {"repetition_penalty": 1.8, "suppress_tokens": list(range(1, 300, 2)), "min_length": 1}
    model, tokenizer = save_writer("Llama", tmp_path, tiny_model, decoding)
    expected = greedy(model, tokenizer)
    assert tokens_of(respond(tmp_path)) == expected
    assert expected != greedy(model, tokenizer, repetition_penalty=1.0)
    assert "sets min_length, which distcap does not apply" in caplog.text


@pytest.mark.parametrize("beams", [1, 4])
def test_a_checkpoint_that_asks_for_beam_search_is_warned_of(tiny_model, tmp_path, caplog, beams):
    model, tokenizer = save_writer("Llama", tmp_path, tiny_model, {"num_beams": beams})
    assert tokens_of(respond(tmp_path, PROMPTS[:2])) == greedy(model, tokenizer, PROMPTS[:2], num_beams=1)
    assert ("sets num_beams, which distcap does not apply" in caplog.text) == (beams > 1)


def test_a_draw_depends_on_the_seed_and_the_sample_but_not_on_the_batch(writer):
    _, model, _ = writer("Llama")
    prompts, sampled = [*PROMPTS[:4], PROMPTS[0]], {"temperature": 1.5, "top_p": 0.95}
    together = tokens_of(respond(model, prompts, generation=sampled))
    assert tokens_of(respond(model, prompts, generation=sampled, run={"batch_tokens": 1})) == together
    assert tokens_of(respond(model, prompts[:2], generation=sampled)) == together[:2]
    assert together[0] != together[-1]
    reseeded = tokens_of(respond(model, prompts, generation=sampled, seed=1))
    assert all(one != other for one, other in zip(together, reseeded, strict=True))


def test_edits_steer_the_response_as_hooks_steer_generate(writer, tmp_path):
    folder, model, tokenizer = writer("Llama")
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "v.npy", vector)
    edits = [
        {"site": "resid_post.1", "add": tmp_path / "v.npy", "scale": 2, "positions": "response"},
        {"site": "mlp_out.2", "zero": True},  # After the only hook.
    ]
    acts = respond(folder, hooks="resid_post.1", model={"edits": edits})
    block, last = model.model.layers[1], (model.model.layers[2].mlp, torch.zeros_like)
    # With a cache, a pass over one token is a pass over the response.
    with changing([(block, lambda rows: rows + 2 * vector * (rows.shape[1] == 1)), last]):
        expected = greedy(model, tokenizer)
    assert tokens_of(acts) == expected != greedy(model, tokenizer)
    for item in acts:
        rows = output_of(model, block, item["tokens"])
        rows[item["response"]["start"] :] += 2 * vector
        assert worst_error(item["resid_post.1"].numpy(), rows) < 1e-4


def test_each_token_is_the_likeliest_under_a_splice_and_an_edit_of_content(writer, tmp_path):
    """The pass that stores `logits` shares no code for positions with the steps that generate."""
    _, model, tokenizer = writer("Llama")
    np.save(tmp_path / "v.npy", np.linspace(-3, 3, WIDTH))
    changed = {
        "splice": {"site": "resid_post.0", "sae": save_lossy(tmp_path / "sae", WIDTH)},
        "edits": [{"site": "resid_post.0", "add": tmp_path / "v.npy", "positions": "content"}],
    }
    prompts = [f"<|end|>{prompt}<|end|>" for prompt in PROMPTS]
    acts = respond(model, prompts, {"site": "logits", "store": "topk:1"}, model=changed)
    assert tokens_of(acts) != greedy(model, tokenizer, prompts)
    for item in acts:
        start, (_, likeliest) = item["response"]["start"], item["logits"]
        assert item["tokens"][start:].tolist() == likeliest[start - 1 : -1, 0].tolist()


def test_a_model_that_padding_would_harm_generates_in_a_plainer_way(writer, monkeypatch, caplog):
    _, model, tokenizer = writer("GPT-2")
    expected, forward = greedy(model, tokenizer), type(model).forward

    def without_positions(self, input_ids, position_ids=None, **others):
        return forward(self, input_ids, **others)

    monkeypatch.setattr(type(model), "forward", without_positions)
    assert tokens_of(respond(model)) == expected
    assert "only prompts of one length will share a batch" in caplog.text


def test_a_model_without_a_cache_still_generates(writer, monkeypatch, caplog):
    _, model, tokenizer = writer("GPT-2")
    expected, forward = greedy(model, tokenizer, PROMPTS[:3]), type(model).forward

    def forgetful(self, input_ids, use_cache=None, **others):
        return forward(self, input_ids, use_cache=False, **others)

    monkeypatch.setattr(type(model), "forward", forgetful)
    assert tokens_of(respond(model, PROMPTS[:3])) == expected
    assert "a pass over the whole sequence" in caplog.text


def test_the_trial_sees_a_lost_cache_though_the_prompt_is_one_token(writer, monkeypatch):
    _, model, _ = writer("Llama")
    expected, forward = generated(model, [5], NEW), type(model).forward

    def forgetful(self, input_ids, use_cache=None, **others):
        return forward(self, input_ids, use_cache=False, **others)

    monkeypatch.setattr(type(model), "forward", forgetful)
    assert tokens_of(respond(model, [[5]], tokens={"bos": False})) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mamba", {"state_size": 4}),
        ("bloom", {"n_head": 2}),
        ("lfm2", {"num_attention_heads": 2, "num_key_value_heads": 2, "full_attn_idxs": [1]}),
    ],
)
def test_models_with_other_caches(tiny_model, kind, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "initializer_range": 0.3,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **settings)
    ).eval()
    model.generation_config.eos_token_id = END_IDS
    acts = respond(model, PROMPTS[:4], tokenizer=tokenizer)
    assert tokens_of(acts) == greedy(model, tokenizer, PROMPTS[:4], pad_token_id=0)


@pytest.mark.slow
def test_a_response_may_cross_the_length_at_which_longrope_switches(tiny_model, tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
    switch = {"original_max_position_embeddings": 20}
    model, tokenizer = save_writer("Phi-3", tmp_path, tiny_model, rope_parameters=rotary | switch, **switch)
    lengths = [len(tokenizer(prompt).input_ids) for prompt in PROMPTS]
    assert any(20 - NEW < length < 20 for length in lengths)
    assert tokens_of(respond(tmp_path)) == greedy(model, tokenizer, use_cache=False)


def test_batches_are_halved_when_memory_runs_out(writer, monkeypatch, caplog):
    _, model, tokenizer = writer("Llama")
    whole = Generator.respond

    def limited(self, samples, *others):
        if len(samples) > 3:
            raise torch.OutOfMemoryError
        return whole(self, samples, *others)

    monkeypatch.setattr(Generator, "respond", limited)
    assert tokens_of(respond(model)) == greedy(model, tokenizer)
    assert "Out of memory: going on with" in caplog.text


def test_long_prompts_that_ran_out_of_memory_leave_short_ones_their_large_batches(writer, monkeypatch):
    whole, sizes = Generator.respond, []

    def limited(self, samples, *others):
        if len(samples) * max(sample.length for sample in samples) > 60:
            raise torch.OutOfMemoryError
        sizes.append(len(samples))
        return whole(self, samples, *others)

    monkeypatch.setattr(Generator, "respond", limited)
    model, options = writer("Llama")[1], {"generation": {"max_new_tokens": 2}, "tokens": {"bos": False}}
    respond(model, [[5] * 40] * 2 + [[6] * 2] * 8, **options)
    assert sizes == [1, 1, 8]
    with pytest.raises(distcap.DistcapError, match=r"out of memory.*generation\.max_new_tokens"):
        respond(model, [[5] * 60], **options)


def test_logits_that_are_not_finite_stop_the_job(writer, tmp_path):
    np.save(tmp_path / "v.npy", np.full(WIDTH, 1e30))
    edit = {"site": "final_norm", "add": tmp_path / "v.npy", "scale": 1e30, "positions": "response"}
    with pytest.raises(distcap.DistcapError, match="not finite at token 1 of the response to"):
        respond(writer("Llama")[1], model={"edits": edit})
