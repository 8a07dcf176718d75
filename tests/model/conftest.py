import functools

import pytest

from tests.support.models import save_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives a family's folder and model."""

    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, save_family(name, folder)

    return saved
