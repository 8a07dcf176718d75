from functools import partial

import pytest
import transformers

from tests.support.media import MediaJob


def _saved(processor, takes, tmp_path_factory):
    processor.save_pretrained(folder := tmp_path_factory.mktemp("processor"))
    return partial(MediaJob, folder, takes)


@pytest.fixture(scope="session")
def processor():
    return transformers.BitImageProcessorPil(
        size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16}
    )


@pytest.fixture(scope="session")
def image_job(processor, tmp_path_factory):
    """Each image is 4 patches."""
    return _saved(processor, "images", tmp_path_factory)


@pytest.fixture(scope="session")
def sound_job(tmp_path_factory):
    """Its input is the waveform as it is."""
    return _saved(transformers.Wav2Vec2FeatureExtractor(do_normalize=False), "audio", tmp_path_factory)


@pytest.fixture(scope="session")
def whisper_job(tmp_path_factory):
    return _saved(transformers.WhisperFeatureExtractor(chunk_length=2), "audio", tmp_path_factory)
