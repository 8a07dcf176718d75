import codecs

import pytest

from distcap import DistcapError, Job
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.overrides import may_hold_secrets
from distcap.job.quantities import parse_count, parse_size
from distcap.job.schema import parse_job
from distcap.job.secrets import redacted

JOB = """\
output: runs/café
model:
  name: some/model
data:
  source: notes.jsonl
capture:
  hooks: [resid_post.6]
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=JOB):
        path = tmp_path / "job.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Job.from_file(path, overrides)

    return load


@pytest.mark.parametrize(
    ("typed", "count"),
    [("1B", 10**9), ("500k", 500_000), ("1e9", 10**9), ("10_000", 10_000), ("1.5M", 1_500_000), (1e3, 1000)],
)
def test_counts_are_read_as_typed(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize("typed", ["1.5", "-3", "1,000", "many", "1e999", True, "9" * 99])
def test_what_is_no_whole_count_is_refused(typed):
    with pytest.raises(ValueError, match="not a count"):
        parse_count(typed)


def test_sizes_tell_decimal_from_binary_units():
    assert [parse_size(size) for size in ("512MB", "2 GiB", "10", "1B")] == [512_000_000, 2 * 2**30, 10, 1]


def test_text_is_never_retyped(load):
    job = load("data.where={lang: no, id: 007, day: 2020-01-01, score: [1.0, 1]}", "model.revision=1234e56")
    assert job.data.where == {"lang": ["no"], "id": ["007"], "day": ["2020-01-01"], "score": ["1.0", "1"]}
    assert job.model.revision == "1234e56"


def test_options_for_other_libraries_get_their_usual_types(load):
    job = load("run.source_options={anon: true, port: 22, user: '22', wait: 0.5, region: no}")
    assert job.run.source_options == {"anon": True, "port": 22, "user": "22", "wait": 0.5, "region": "no"}


def test_overrides_take_globs_lists_and_null(load):
    job = load(
        "data.source=*.jsonl",
        "capture.hooks=[mlp_in.*, {site: mlp_gate.0, store: sign}]",
        "seed=7",
        "seed=null",
    )
    assert job.data.source == ["*.jsonl"]
    assert [(hook.site, hook.store) for hook in job.capture.hooks] == [
        ("mlp_in.*", None),
        ("mlp_gate.0", "sign"),
    ]
    assert job.seed == 42


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + JOB.encode(),
        JOB.encode("utf-16"),
        JOB.encode("utf-16-le"),
        JOB.encode("utf-16-be"),
        JOB.encode("cp1252"),
        JOB.replace("\n", "\r\n").encode(),
        JOB.replace("\n", "\r").encode(),
        JOB.replace("\n", " \t\n\n").encode(),
        JOB.encode() + b"\x1a",
    ],
)
def test_a_job_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(text=saved) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokens.lenght=8", "tokens.lenght: unknown key. Did you mean 'length'"),
        ("tokens.mode=pak", "tokens.mode: 'pak' is not allowed. It should be 'pack', 'truncate' or 'chunk'"),
        ("tokens.bos=maybe", "tokens.bos: 'maybe' is not allowed. It should be 'auto', or true or false"),
        ("data.max_docs=0", "data.max_docs: 0 is not allowed"),
        ("data={source: a, max_docs: 1, max_tokens: 1}", "max_tokens and max_docs are both set"),
        ("capture.hooks=[{site: a, stor: sign}]", "capture.hooks.0.stor: unknown key. Did you mean 'store'"),
        ("capture.store=int4", "capture.store: 'int4' is not a store"),
        ("capture.hooks=null", "capture.hooks is missing"),
        ("model=null", "capture.hooks needs a model"),
        ("model=gpt2", "model: expected keys under it"),
        ("data=null", "data.source is missing"),
        ("output.name=x", "'output' holds no keys"),
        ("just-a-word", "is not an override"),
    ],
)
def test_a_mistake_is_named_by_its_key(load, override, message):
    with pytest.raises(DistcapError, match=message):
        load(override)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "output: other\n", "line 8: 'output' is given twice"),
        (JOB.replace("  name", "\tname"), "line 3: not valid YAML"),
        (JOB.replace("output: ", "output:\xa0"), "non-breaking spaces"),
        (f"```yaml\n{JOB}```\n", "Remove the ``` lines"),
        ("", "holds no job"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        (BOMB, "too many"),
        (JOB + "seed: !!python/object/apply:os.getpid []\n", "seed"),
    ],
    ids=range(9),
)
def test_a_broken_or_hostile_file_is_refused(load, text, message):
    with pytest.raises(DistcapError, match=message):
        load(text=text)


def test_the_fingerprint_ignores_spelling_defaults_and_what_may_change(load):
    same = ["output=elsewhere", "run.threads=3", "seed=42", "capture.hooks={site: resid_post.6}", "tokens={}"]
    assert fingerprint(load(*same, "shards.size=512MB", "model.kwargs.token=abc")) == fingerprint(load())


@pytest.mark.parametrize(
    "override", ["seed=1", "tokens.length=8", "data.where.token=a", "model.kwargs.pad_token=a"]
)
def test_the_fingerprint_sees_what_decides_the_output(load, override):
    assert fingerprint(load(override)) != fingerprint(load())


def test_a_url_signed_again_is_the_same_job_and_keeps_its_secret(load):
    url = "https://me:hunter2@host/a.jsonl?X-Amz-Date={0}&X-Amz-Signature=sig{0}"
    first, second = (
        load(f"data.source={url.format(n)}", "run.output_options.secret=hunter2") for n in (1, 2)
    )
    assert fingerprint(first) == fingerprint(second)
    assert stored_settings(first)["data"]["source"] == ["https://host/a.jsonl"]
    assert "hunter2" not in str(stored_settings(first)) + repr(first.run)


def test_a_query_that_names_the_file_is_kept():
    assert redacted("see http://host/get?part=2 now") == "see http://host/get?part=2 now"


def test_azure_containers_are_not_taken_for_users(load):
    first, second = (load(f"data.source=abfs://{name}@lab.dfs.core.windows.net/a.jsonl") for name in "ab")
    assert fingerprint(first) != fingerprint(second)
    assert redacted("abfs://me:hunter2@host/a") == "abfs://host/a"


@pytest.mark.parametrize(
    "override",
    [
        "model.kwargs.token=hunter2",
        "model.kwargs.hub={token: hunter2}",
        "model.kwargs.headers.Authorization=hunter2",
        "model.kwargs={wandb_api_key: hunter2}",
        "model.kwargs.aws_session_token=hunter2",
        "model.splice={site: resid_post.1, loader: 'a:b', kwargs: {token: hunter2}}",
        "run={output_options: {key: hunter2}}",
        "run.source_options.key=hunter2",
    ],
)
def test_a_credential_is_neither_stored_nor_repeated(load, override):
    assert "hunter2" not in str(stored_settings(load(override)))
    assert may_hold_secrets(override)


@pytest.mark.parametrize(
    "override",
    [
        "model.kwargs.num_key_value_heads=2",
        "model.kwargs={pad_token: a}",
        "data.where.token=a",
        "output=sftp://me@host/run",
    ],
)
def test_an_override_that_the_same_job_needs_is_repeated(override):
    assert not may_hold_secrets(override)


def test_a_key_outside_its_section_is_told_where_it_belongs():
    with pytest.raises(DistcapError, match=r"keep: unknown key\. It belongs under data\."):
        parse_job({"output": "runs/a", "data": {"source": "demo"}, "keep": "label"})
