"""Rows straight from the model, with nothing on disk: `capture` and `stream`."""
