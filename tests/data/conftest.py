import functools
import json
from dataclasses import dataclass

import numpy as np
import pytest

from distcap.data.plan.planner import plan_data
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.tokens import tokenizer as tokenizer_module
from distcap.errors import DistcapError
from distcap.job.schema import parse_job

BOS, EOS = 256, 257


def save_byte_tokenizer(folder, template=None, **options):
    """A token is a byte of UTF-8, so that a test knows every id without asking the tokenizer."""
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    if template:
        specials = [("<s>", BOS), ("</s>", EOS)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    options = {"bos_token": "<s>", "eos_token": "</s>"} | options
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    return save_byte_tokenizer(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def framing_tokenizer(tmp_path_factory):
    """It puts BOS before a text and EOS after it."""
    return save_byte_tokenizer(tmp_path_factory.mktemp("framing"), "<s> $A </s>")


@dataclass
class Planned:
    job: object
    plan: object

    @functools.cached_property
    def lanes(self):
        return Lanes(self.job, self.plan)

    def lane(self, number=0, split="train", cursor=None):
        reader = self.lanes.open(split, number, cursor)
        return list(reader), reader.counts

    def samples(self, split="train"):
        return [sample for number in range(len(self.plan.lanes)) for sample in self.lane(number, split)[0]]

    def counts(self, split="train"):
        return [self.lane(number, split)[1] for number in range(len(self.plan.lanes))]

    def tokens(self, split="train"):
        return [sample.input.tolist() for sample in self.samples(split)]

    def documents(self, split="train"):
        """Each document's tokens, put together from its spans, by where it came from."""
        found = {}
        for sample in self.samples(split):
            for doc in sample.json["docs"]:
                tokens = found.setdefault((doc["file"], doc["byte"], doc["row"]), [])
                assert doc["offset"] == len(tokens)
                tokens += sample.input[doc["start"] : doc["end"]].tolist()
        return found

    def texts(self, split="train"):
        return [bytes(tokens).decode() for tokens in self.documents(split).values()]

    def assert_resumes(self, split="train", places=12):
        """Opening a lane at a stored cursor gives the samples that follow, and the same counts."""

        def whole(sample):
            positions = None if sample.positions is None else sample.positions.tolist()
            return sample.ordinal, sample.input.tolist(), sample.json, positions, json.dumps(sample.cursor)

        for number in range(len(self.plan.lanes)):
            samples, counts = self.lane(number, split)
            for place in set(np.linspace(0, len(samples) - 1, places if samples else 0).astype(int)):
                rest, again = self.lane(number, split, json.loads(json.dumps(samples[place].cursor)))
                assert list(map(whole, rest)) == list(map(whole, samples[place + 1 :]))
                assert again == counts


@pytest.fixture(scope="session")
def loaded_tokenizers():
    return {}


@pytest.fixture
def tokenizers_loaded_once(loaded_tokenizers, monkeypatch):
    load = tokenizer_module.load_tokenizer

    def load_once(name, revision, job):  # Loading takes longer than most of these tests.
        if name not in loaded_tokenizers:
            loaded_tokenizers[name] = load(name, revision, job)
        return loaded_tokenizers[name]

    monkeypatch.setattr(tokenizer_module, "load_tokenizer", load_once)


@pytest.fixture
def planned(byte_tokenizer, tokenizers_loaded_once):
    """Plans a job that only tokenises: by default with the byte tokenizer, and in the source's order."""

    def plan(source, tokens=None, positions="all", seed=42, run=None, model=None, **data):
        settings = {
            "output": "unused",
            "seed": seed,
            "data": {"source": source, "shuffle": False} | data,
            "tokens": {"tokenizer": byte_tokenizer} | (tokens or {}),
            "capture": {"positions": positions},
            "run": run or {},
        }
        if data.get("kind") == "arrays":
            settings |= {"tokens": tokens or {}, "model": {"loader": "unused:unused"}}
            settings["capture"] |= {"hooks": [{"module": "unused"}]}
        job = parse_job(settings)
        plan = plan_data(job, model)
        return Planned(job, type(plan).model_validate_json(plan.to_bytes()))

    return plan


@pytest.fixture
def refusal(planned):
    """The message that such a job is refused with."""

    def message(*arguments, **options):
        with pytest.raises(DistcapError) as refused:
            planned(*arguments, **options).samples()
        assert refused.value.exit_code == 2
        return str(refused.value)

    return message


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or a list of records as JSONL."""

    def write(name, content):
        if isinstance(content, list):
            records = [{"text": record} if isinstance(record, str) else record for record in content]
            content = "".join(json.dumps(record) + "\n" for record in records)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def small_scale(monkeypatch):
    """Makes a source of kilobytes behave as one of gigabytes does: many pieces, lanes, windows and blocks."""
    from distcap.data.plan import partition
    from distcap.data.sources.files import LocalFile

    sizes = {"SMALL_SOURCE": 4000, "WINDOW": 8000, "_ORDERED_WINDOW": 1500, "_SMALLEST_PIECE": 1000}
    for name, size in sizes.items():
        monkeypatch.setattr(partition, name, size)
    monkeypatch.setattr(LocalFile, "largest_read", 301)
    for module in ("text.lines", "blocks"):  # In this order, or a first import would keep the small value.
        monkeypatch.setattr(f"distcap.data.formats.{module}.FIRST_READ", 257)
