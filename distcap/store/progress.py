"""How work that goes through an output tells its caller how far it is."""

from collections.abc import Callable

OnProgress = Callable[[int, int], None]
"""Told how much is done, and of how much."""
