"""Runs a model that does not fit: one block on the device at a time, and many batches through it."""
