"""`distcap.capture` against plain passes of the very model that it is given."""

import copy
import gc
import os
import pickle
import random
import signal
import sys
import threading
import weakref

import datasets
import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import distcap
from distcap import DistcapError
from distcap.model.capturer import Capturer
from distcap.model.checks.trial import Trial
from tests.support import commands
from tests.support.jobs import make_texts, read_samples, write_jsonl
from tests.support.models import plain_sites, save_family, worst_error

TEXTS, HOOK = make_texts(7, longest=12), "resid_post.1"
IDS = [[5, 9, 7], [8, 4, 4, 30, 6, 11, 12], [20, 21]]


@pytest.fixture
def model(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


@torch.no_grad()
def plain(model, sequences):
    passes = (model(torch.tensor([ids]), output_hidden_states=True) for ids in sequences)
    return [output.hidden_states[2][0].numpy() for output in passes]


def assert_rows(acts, expected):
    assert len(acts) == len(expected)
    assert worst_error(acts.arrays(HOOK), np.concatenate(expected)) < 1e-5


def test_each_document_is_a_sequence_in_order_and_nothing_is_written(model, tokenizer, tmp_path, monkeypatch):
    of_other_tests = fsspec.filesystem("memory").find("/")
    monkeypatch.chdir(tmp_path)
    texts = make_texts(150)  # Several shards.
    acts = distcap.capture(model, texts, HOOK)
    ids = tokenizer(texts)["input_ids"]
    assert [item["tokens"].tolist() for item in acts] == ids
    assert_rows(acts, plain(model, ids))
    assert not list(tmp_path.iterdir()) and fsspec.filesystem("memory").find("/") == of_other_tests
    served = torch.cat(list(pickle.loads(pickle.dumps(acts)).batches(HOOK, 500))).numpy()
    assert np.array_equal(np.sort(served, axis=0), np.sort(acts.arrays(HOOK), axis=0))


def test_a_name_and_a_source_do_as_well_as_objects(model, tokenizer, tiny_model, tmp_path):
    acts = distcap.capture(tiny_model, write_jsonl(tmp_path / "a.jsonl", TEXTS), HOOK, positions="last")
    assert_rows(acts, [rows[-1:] for rows in plain(model, tokenizer(TEXTS)["input_ids"])])


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: iter(rows),
        lambda rows: pd.DataFrame(rows, index=range(70, 0, -10)),
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    ],
    ids=["dicts", "DataFrame", "dataset"],
)
def test_records_keep_their_labels(model, tokenizer, form):
    records = form([{"label": index % 3, "text": text} for index, text in enumerate(TEXTS)])
    acts = distcap.capture(model, records, HOOK, positions="mean", data={"keep": "label"})
    assert_rows(acts, [rows.mean(0)[None] for rows in plain(model, tokenizer(TEXTS)["input_ids"])])
    assert acts.column("label").tolist() == [0, 1, 2, 0, 1, 2, 0]


def test_chats_go_through_the_given_tokenizers_template(model, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "a"}] for text in TEXTS]
    acts = distcap.capture(model, chats, HOOK, tokenizer=tokenizer)
    assert_rows(acts, plain(model, tokenizer.apply_chat_template(chats)["input_ids"]))


def test_an_endless_iterable_is_read_as_far_as_the_budget(model):
    acts = distcap.capture(model, iter(lambda: torch.tensor(IDS[0]), None), HOOK, data={"max_docs": 3})
    assert_rows(acts, plain(model, [IDS[0]] * 3))


@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "Mixtral", "BERT"])
def test_a_loaded_model_has_every_site_also_on_a_second_call(family, tmp_path):
    model = save_family(family, tmp_path)
    expected = [plain_sites(model, ids, 1) for ids in IDS]
    hooks = [name for name in expected[0] if name != "logits"]
    for _ in range(2):
        acts = distcap.capture(model, IDS, hooks)
        for name in hooks:
            assert worst_error(acts.arrays(name), np.concatenate([e[name] for e in expected])) < 1e-4, name


def test_any_module_takes_arrays():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh()), torch.randn(6, 3)
    acts = distcap.capture(model, inputs, {"module": "1"}, data={"kind": "arrays"})
    assert worst_error(acts.arrays("1"), model(inputs).detach()) < 1e-5


def state_of(model, tokenizer):
    """Objects are compared by identity, tensors by memory and content."""

    def spelt(value):
        if isinstance(value, torch.Tensor):
            grad = None if value.grad is None else spelt(value.grad)
            facts = value.data_ptr(), value.dtype, value.requires_grad, value._version
            return id(value), *facts, value.detach().numpy().tobytes(), grad
        return {key: spelt(item) for key, item in value.items()} if isinstance(value, dict) else repr(value)

    backend = tokenizer.backend_tokenizer
    return {
        "modules": [(id(module), type(module), spelt(vars(module))) for module in model.modules()],
        "config": spelt(vars(model.config)),
        "tokenizer": (backend.truncation, backend.padding),
        "patches": (masking_utils.find_packed_sequence_indices, modeling_llama.apply_rotary_pos_emb),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled()),
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
    }


def fail(*_):
    raise RuntimeError("a broken pass")


@pytest.mark.parametrize(
    ("trouble", "error"),
    [(None, None), (fail, DistcapError), (lambda *_: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)],
    ids=["done", "error", "ctrl-c"],
)
def test_the_model_and_the_process_are_left_as_they_were(trouble, error, tokenizer, tmp_path, monkeypatch):
    model = save_family("Llama", tmp_path, vocab_size=len(tokenizer), attention_dropout=0.5).train()
    model.model.layers[0].eval().mlp.requires_grad_(False)
    loss = model(torch.tensor(IDS[:1])).logits.sum()
    loss.backward(retain_graph=True)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(TEXTS, padding=True, truncation=True, max_length=3)
    passes = []

    def hook(module, args, output):
        passes.append(random.random() + float(torch.rand(())))
        if trouble and output.shape[:2].numel() > 200:  # Past the trial, with every patch in place.
            trouble()

    model.model.layers[0].mlp.register_forward_hook(hook)
    monkeypatch.setattr("distcap.model.capturer.keep_large_blocks", fail)
    before, threads = state_of(model, tokenizer), set(threading.enumerate())
    options = {"tokenizer": tokenizer, "model": {"dtype": "bfloat16"}, "run": {"threads": 3}}
    if error:
        with pytest.raises(error):
            distcap.capture(model, make_texts(40), HOOK, **options)
    else:
        distcap.capture(model, make_texts(40), HOOK, **options)
    assert passes and state_of(model, tokenizer) == before
    loss.backward()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_model_that_always_gives_hidden_states_gives_no_more_afterwards(tmp_path):
    model = save_family("Llama", tmp_path, output_hidden_states=True)
    distcap.capture(model, IDS, HOOK)
    assert len(model(torch.tensor(IDS[:1])).hidden_states) == model.config.num_hidden_layers + 1


def test_the_callers_modes_do_not_change_the_rows(model):
    expected = plain(model, IDS)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        acts = distcap.capture(torch.nn.DataParallel(model.train()), IDS, HOOK)
    assert_rows(acts, expected)


def test_a_second_call_has_no_trial_but_the_fast_path_and_todays_weights(model, monkeypatch):
    seen, close = [], Capturer.close
    monkeypatch.setattr(Capturer, "close", lambda self: (seen.append(self.description), close(self)))
    plain(model, IDS)
    distcap.capture(model, IDS, HOOK)
    model.transformer.h[0].mlp.c_fc.weight.data *= 9
    monkeypatch.setattr(Trial, "__init__", fail)
    assert_rows(distcap.capture(model, IDS, HOOK), plain(model, IDS))
    assert seen[0] == seen[1] and "unpadded batches" in seen[1]
    model.transformer.h[0].mlp.act = torch.nn.ReLU()
    with pytest.raises(DistcapError, match="a broken pass"):
        distcap.capture(model, IDS, HOOK)


def test_a_hook_of_the_callers_acts_as_in_a_plain_pass_whatever_it_did_before(model):
    strength = []

    def steer(module, args, output):
        output[:, -1, 0] += sum(strength)

    model.transformer.h[0].register_forward_hook(steer)
    distcap.capture(model, IDS, HOOK)
    strength.append(5.0)
    assert_rows(distcap.capture(model, IDS, HOOK), plain(model, IDS))


def test_nothing_keeps_the_model_alive(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    acts, weight = distcap.capture(model, TEXTS, HOOK), weakref.ref(model.transformer.h[0].mlp.c_fc.weight)
    del model
    gc.collect()
    assert weight() is None and len(acts) == len(TEXTS)


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        (
            ["a", "b", " ", None],
            {},
            r"2 documents would be dropped \(1 empty, 1 missing\), the first at index 2",
        ),
        (pd.DataFrame({"text": ["a", None]}), {}, "1 missing.*index 1"),
        (["a", "<|end|>"], {"positions": "content"}, "no token at the chosen positions.*index 1"),
        (["a", "row " * 200], {}, r"documents\[1\].* do not fit"),
        ("one whole sentence", {}, "Put a single text in a list"),
        ([{"role": "user", "content": "a"}], {}, "one message of a chat"),
        ([5, 9], {}, r"documents\[0\]: its type is int"),
        ([{"text": "a", "picture": object()}], {}, "Leave that column out"),
        ({"train": TEXTS}, {}, "one split"),
        ([], {}, "there is none"),
        (TEXTS, {"token": {}}, "Did you mean 'tokens'"),
        (TEXTS, {"capture": {"hooks": ["loss"]}}, "capture.hooks.*Keep one"),
        (TEXTS, {"model": {"adapter": "x"}}, "model.adapter.*this one is loaded"),
        (TEXTS, {"data": {"validation_tokens": 9}}, "Pass output="),
    ],
)
def test_refusals_come_before_any_work(model, documents, options, message, no_weights):
    no_weights()
    with pytest.raises(DistcapError, match=message):
        distcap.capture(model, documents, HOOK, **options)


def test_dropping_and_cutting_can_be_asked_for(model):
    options = {"data": {"on_bad_row": "skip"}, "tokens": {"length": 3, "overflow": "keep_end"}}
    acts = distcap.capture(model, [IDS[0], [], IDS[1]], HOOK, **options)
    assert_rows(acts, plain(model, [IDS[0], IDS[1][-3:]]))
    assert [item["docs"][0]["row"] for item in acts] == [0, 2]


def test_what_memory_cannot_hold_is_refused(model, monkeypatch, no_weights):
    no_weights()
    monkeypatch.setattr("distcap.live.capturing.free_host_memory", lambda: 10**6)
    with pytest.raises(DistcapError, match=r"would take about .*Pass output="):
        distcap.capture(model, make_texts(100), "mlp_hidden.*")


def test_an_output_belongs_to_its_documents_and_weights(model, tmp_path, caplog):
    output = tmp_path / "out"
    assert_rows(distcap.capture(model, IDS, HOOK, output=output), expected := plain(model, IDS))
    stored = np.concatenate([sample[f"{HOOK}.npy"] for sample in read_samples(output)])
    assert worst_error(stored, np.concatenate(expected)) < 1e-5
    assert_rows(distcap.capture(model, IDS, HOOK, output=output), expected)
    assert not caplog.records
    other = copy.deepcopy(model)
    other.transformer.wte.weight.data += 1
    for arguments in ((model, IDS[::-1]), (other, IDS)):
        with pytest.raises(DistcapError, match="holds another job"):
            distcap.capture(*arguments, HOOK, output=output)
    assert commands.distcap("verify", output).returncode == 0
    assert commands.distcap("show", output).returncode == 0
    assert "cannot be loaded again" in commands.distcap("verify", output, "--recompute", "1").stderr


@pytest.mark.parametrize("in_a_notebook", [True, False])
def test_a_notebook_gets_a_bar_and_a_log_file_none(model, in_a_notebook, monkeypatch, capsys):
    monkeypatch.setattr("distcap.live.bar._REDRAW_SECONDS", 0.0005)
    if in_a_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    capsys.readouterr()
    tokens = len(distcap.capture(model, make_texts(100), HOOK).arrays(HOOK))
    shown = capsys.readouterr().err
    assert f"\r[################] {tokens:,} of {tokens:,} tokens" in shown if in_a_notebook else not shown


def test_pools_give_one_row_a_document(model, tokenizer):
    expected = plain(model, IDS)
    options = {"tokenizer": tokenizer, "tokens": {"bos": False}}
    means = distcap.capture(model, IDS, HOOK, positions="content", pool="mean", **options).arrays(HOOK)
    lasts = distcap.capture(model, IDS, HOOK, pool="last", **options).arrays(HOOK)
    assert worst_error(means, [rows.mean(0) for rows in expected]) < 1e-4
    assert worst_error(lasts, [rows[-1] for rows in expected]) < 1e-4
    maxima = distcap.capture(model, IDS, HOOK, positions=slice(-2, None), pool="max", **options).arrays(HOOK)
    assert worst_error(maxima, [np.asarray(rows[-2:]).max(0) for rows in expected]) < 1e-4
