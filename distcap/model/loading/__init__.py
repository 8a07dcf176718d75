"""Pins a model, and loads as much of it as a job needs."""
