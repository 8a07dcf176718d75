import pickle

import pytest

from distcap import DistcapError
from distcap.errors import FailureError, reported_under


def test_an_error_made_of_one_text_says_just_that():
    assert DistcapError("a: b. c").args == ("a: b. c",)


def test_the_parts_make_the_message_and_survive_a_trip_between_processes():
    error = pickle.loads(pickle.dumps(DistcapError("7 is odd", key="run.threads", remedy="Use 8.")))
    assert str(error) == "run.threads: 7 is odd. Use 8."
    assert (error.key, error.problem, error.remedy) == ("run.threads", "7 is odd", "Use 8.")


def test_an_error_under_another_key_keeps_its_kind_and_a_users_text():
    with pytest.raises(FailureError) as caught, reported_under("adapt.layers"):
        raise FailureError("'capture.hooks' is no site", key="capture.hooks", remedy="Name one.")
    assert str(caught.value) == "adapt.layers: 'capture.hooks' is no site. Name one."
