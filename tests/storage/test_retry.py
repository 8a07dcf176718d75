import time
from types import SimpleNamespace

import pytest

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
