import functools

import pytest

from tests.support.generating import save_writer


@pytest.fixture(scope="session")
def writer(tiny_model, tmp_path_factory):
    """Gives a family's folder, model and tokenizer."""

    @functools.cache
    def saved(family):
        folder = tmp_path_factory.mktemp("writer")
        return folder, *save_writer(family, folder, tiny_model)

    return saved
