"""Waits for another process to get somewhere, however busy the machine is."""

import time

import pytest


def wait_until(reached, explain=lambda: "", seconds=120):
    """The first true value of `reached`."""
    deadline = time.monotonic() + seconds
    while not (value := reached()):
        if time.monotonic() > deadline:
            pytest.fail(f"still waiting after {seconds} s\n{explain()}")
        time.sleep(0.05)
    return value
