"""The order in which a sweep launches work and waits for it, with a stand-in for the GPU's stream."""

from types import SimpleNamespace

import pytest

from distcap.model.layerwise import adapting, kernel_queue
from distcap.model.layerwise.blocks import StreamedBlocks
from distcap.model.sweeper import Sweeper
from tests.model.layerwise.test_adapters import lora, trained
from tests.model.layerwise.test_rows import LAYERWISE, SAMPLES
from tests.support.models import job_for, save_family, started


class LateStream:
    """It finishes nothing until it is waited for."""

    def __init__(self):
        self.launched, self.finished = [], 0

    @property
    def queued(self):
        return self.launched[self.finished :]

    def synchronize(self):
        self.finished = len(self.launched)

    def record_event(self):
        mark = len(self.launched)
        return SimpleNamespace(synchronize=lambda: setattr(self, "finished", max(self.finished, mark)))


@pytest.mark.filterwarnings("ignore")
def test_one_batch_stays_queued_and_no_read_starts_beside_a_rewrite(tmp_path, monkeypatch):
    stream, at_steps, at_reads = LateStream(), [], []
    rewrite, read = adapting._without_product, StreamedBlocks._read

    def rewriting(*arguments):
        stream.launched.append("rewrite")
        return rewrite(*arguments)

    def reading(blocks, number):
        at_reads.extend(stream.queued)
        return read(blocks, number)

    def advanced(tokens):
        if tokens:
            at_steps.append(len(stream.queued))
            stream.launched.append("batch")

    monkeypatch.setattr(adapting, "_without_product", rewriting)
    monkeypatch.setattr(kernel_queue, "compute_stream", lambda device: stream)
    trained(save_family("Llama", tmp_path / "base"), lora(init_lora_weights="pissa"), tmp_path / "adapter")
    keys = {"name": tmp_path / "base", "adapter": tmp_path / "adapter"}
    job = job_for(keys, ["resid_post.1"], run=LAYERWISE | {"optimize": False})
    with started(job, SAMPLES) as (capturer, _):
        stream.synchronize()
        before = stream.finished
        monkeypatch.setattr(StreamedBlocks, "_read", reading)
        assert len(list(Sweeper(capturer).sweep([SAMPLES], advanced))) > 2
    assert "rewrite" in stream.launched[before:] and not at_reads
    assert max(at_steps) == 1
