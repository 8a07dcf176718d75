import time
from types import SimpleNamespace

import pytest

from distcap.errors import FailureError
from distcap.storage.retry import retrying


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "40"}, 40, 40),
        ({"ratelimit": '"resolvers";r=0;t=280'}, 280, 280),
        ({"ratelimit": '"resolvers";r=10;t=280'}, 0, 1),
    ],
)
def test_a_retry_waits_as_long_as_the_server_asks(monkeypatch, headers, least, most):
    pauses, refusal = [], OSError("too many requests")
    refusal.response = SimpleNamespace(status_code=429, headers=headers)
    monkeypatch.setattr(time, "sleep", pauses.append)

    def request():
        if not pauses:
            raise refusal
        return "served"

    assert retrying("reading", request, 300) == "served"
    assert least <= pauses[0] <= most


@pytest.mark.parametrize(
    ("headers", "waited"), [({"ratelimit": '"api";r=0;t=280'}, [280] * 12), ({"retry-after": "280"}, [])]
)
def test_only_the_hubs_rate_limit_is_waited_out_beyond_the_limit_for_an_hour(monkeypatch, headers, waited):
    pauses, refusal = [], OSError("too many requests")
    refusal.response = SimpleNamespace(status_code=429, headers=headers)
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(pauses))

    def request():
        raise refusal

    with pytest.raises(FailureError, match="still fails"):
        retrying("reading", request, 10)
    assert pauses == waited
