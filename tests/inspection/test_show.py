"""`distcap show`, against NumPy over what stock webdataset reads."""

import contextlib
import io
import json
import re

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from distcap.cli.app import main
from distcap.inspection.token_texts import token_texts
from tests.support.commands import distcap
from tests.support.jobs import make_texts, read_samples
from tests.support.outputs import noise, write_output

HIT = re.compile(r"^ *(\S+)  sample (\d+), position (\d+)", re.M)


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture(scope="module")
def samples(run):
    return read_samples(run)


def show(output, *flags):
    result = distcap("show", output, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def tokens_and_values(printed):
    """The tokens' text without spaces, and the numbers under them."""
    blocks = [f"{block}\n".split("\n") for block in printed.split("\n\n")[1:]]
    text = "".join(block[0][7:] for block in blocks).replace(" ", "")
    return text, [float(word) for block in blocks for word in block[1].split()]


def hits(printed):
    return [(float(value), int(sample), int(position)) for value, sample, position in HIT.findall(printed)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", lambda s: np.linalg.norm(s["resid_post.0.npy"], axis=1)),
        ("--hook resid_post.2 --channel 7", lambda s: s["resid_post.2.npy"][:, 7]),
        ("--hook loss", lambda s: s["loss.npy"][:, 0]),
        ("--hook mlp_gate.1 --channel 9", lambda s: np.unpackbits(s["mlp_gate.1.sign.npy"], axis=1)[:, 9]),
    ],
)
def test_each_token_has_its_value(run, samples, texts, flags, expected):
    printed = show(run, "--sample", 60, *flags.split())
    text, values = tokens_and_values(printed)
    assert text == "<|end|>" + texts[61].replace(" ", "")
    assert_allclose(values, expected(samples[60]), rtol=1e-3)
    assert samples[60]["__key__"] in printed and ".jsonl, row 61" in printed
    assert max(map(len, printed.split("\n")[3:])) <= 100


def test_dataset_text_stays_text(run):
    printed = show(run)
    assert not re.search("[\x00-\x09\x0b-\x1f]", printed)
    assert tokens_and_values(printed)[0].endswith(r"[boldred]x[/]\x1b[2J\x07$\frac${{7*7}}:smile:é日本")


@pytest.mark.parametrize(("flags", "expected"), [([], r"\u65e5"), (["--top", "1"], r"\xab")])
def test_what_the_terminal_cannot_encode_is_spelt_out(run, flags, expected):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with contextlib.redirect_stdout(terminal), pytest.raises(SystemExit) as end:
        main(["show", str(run), *flags])
    assert not end.value.code and expected in terminal.buffer.getvalue().decode()


def test_terminal_gets_colours_and_no_other_codes(run, monkeypatch):
    plain = show(run)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    coloured = show(run)
    assert coloured != plain and re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("channel", [None, 3, 20])
def test_top_finds_the_largest_values_of_all_shards(run, samples, channel, skip):
    flags = ["--channel", channel] * (channel is not None) + ["--skip-special"] * skip
    found = hits(show(run, "--hook", "resid_post.1", "--top", 12, *flags))
    rows = [s["resid_post.1.npy"].astype(np.float64) for s in samples]
    values = [np.linalg.norm(r, axis=1) if channel is None else r[:, channel] for r in rows]
    every = [(v, n, p) for n, of in enumerate(values) for p, v in enumerate(of) if p or not skip]
    expected = sorted(every, key=lambda hit: -hit[0])[:12]
    assert_allclose(found, expected, rtol=1e-3)


def test_top_of_equal_values_gives_the_earliest(run, samples):
    bits = [np.unpackbits(sample["mlp_gate.1.sign.npy"], axis=1)[:, 9] for sample in samples]
    expected = [(1, number, position) for number, of in enumerate(bits) for position in np.flatnonzero(of)]
    assert hits(show(run, "--hook", "mlp_gate.1", "--channel", 9, "--top", 40)) == expected[:40]


def test_top_marks_the_token_in_its_context(run, samples, tiny_model):
    printed = show(run, "--hook", "loss", "--top", 1, "--skip-special")
    ((_, number, position),) = hits(printed)
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    before, token = (tokenizer.decode([i], False) for i in samples[number]["tokens.npy"][position - 1 :][:2])
    assert f"{before}«{token}»" in printed


def test_top_reads_only_the_shards_that_can_hold_a_larger_value(tmp_path):
    write_output(tmp_path / "run")  # Channel 0 counts the 192 rows.
    for path in sorted((tmp_path / "run" / "shards").iterdir())[:-1]:
        path.unlink()
    assert hits(show(tmp_path / "run", "--channel", 0, "--top", 2)) == [(191, 11, 15), (190, 11, 14)]


def test_top_gives_a_separator_to_the_document_that_it_opens_as_locate_does(tmp_path):
    write_output(tmp_path / "run", [8], values=lambda hook, first, count, width: np.eye(8, dtype="f4"))
    assert "position 4 (notes.jsonl, row 1)" in show(tmp_path / "run", "--channel", 4, "--top", 1)


def test_values_stand_under_the_stored_positions_of_the_chosen_split(tmp_path):
    write_output(tmp_path / "run", [4, 4, 6], positions="last", validation=1)
    flags = ["--split", "validation", "--channel", 0]
    *_, tokens, values, _ = show(tmp_path / "run", *flags).split("\n")
    assert values.split() == ["2"] and len(values) == len(tokens.rstrip())
    assert hits(show(tmp_path / "run", *flags, "--top", 5)) == [(2, 0, 5)]


def test_mean_row_belongs_to_no_token(tmp_path):
    write_output(tmp_path / "run", [4, 4, 6], positions="mean")
    assert "for the mean row: 2\n" in show(tmp_path / "run", "--sample", 2, "--channel", 0)
    printed = show(tmp_path / "run", "--channel", 0, "--top", 1, "--skip-special")
    assert "2  sample 2 (" in printed and "«" not in printed


def test_logit_that_was_not_stored_is_blank_not_zero(tmp_path):
    written = write_output(tmp_path / "run", [16], {"logits": (10, "topk:3")}, values=noise)
    rows = written.stacked("logits")
    stored = rows[:, 4] >= np.sort(rows)[:, -3]
    assert_allclose(tokens_and_values(show(written.url, "--channel", 4))[1], rows[stored, 4], rtol=1e-3)
    assert len(hits(show(written.url, "--channel", 4, "--top", 16))) == stored.sum() < 16


@pytest.mark.parametrize(("present", "cause"), [(False, "no such folder"), (True, "no longer the job's")])
def test_missing_or_changed_tokenizer_gives_ids_and_says_so(tiny_model, tmp_path, present, cause):
    written = write_output(tmp_path / "run", [5], tokenizer=tiny_model if present else tmp_path / "gone")
    result = distcap("show", written.url)
    assert "showing token ids" in result.stderr and cause in result.stderr
    assert tokens_and_values(result.stdout)[0] == "".join(map(str, written.samples[0].input))


def test_tokenizer_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    write_output(tmp_path / "run", [5], tokenizer=folder)
    result = distcap("show", tmp_path / "run")
    assert result.returncode == 0 and "custom code" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, tiny_model):
    if request.param == "bytes":
        return tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    pieces = ["▁", *sorted({*"".join(make_texts(9))} - {" "}), *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    d = tokenizers.decoders
    made.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    return made


@given(st.text("ab \né日😀", max_size=20))
def test_token_texts_join_to_the_text(tokenizer, text):
    ids = tokenizer.encode(f"a{text}").ids
    assert "".join(token_texts(tokenizer.decode, ids)) == f"a{text}"


def test_a_character_that_a_sequence_cuts_is_shown_as_damaged_and_hides_no_other(tokenizer):
    cut, rest = tokenizer.encode("a日日").ids[:-1], tokenizer.encode(" b").ids
    assert re.fullmatch("a日\ufffd+", "".join(token_texts(tokenizer.decode, cut)))
    assert re.fullmatch("a日\ufffd+ b", "".join(token_texts(tokenizer.decode, cut + rest)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sample 81", "has samples 0 to 80"),
        ("--sample -1", "has samples 0 to 80"),
        ("--channel 32", "has channels 0 to 31"),
        ("--hook resid_post.9", "has no hook 'resid_post.9'"),
        ("--split validation", "has no split"),
        ("--top 3 --sample 1", "only one of them"),
        ("--skip-special", "Add --top"),
    ],
)
def test_refusal_names_what_there_is(run, flags, message):
    result = distcap("show", run, *flags.split())
    assert result.returncode == 2 and message in result.stderr
