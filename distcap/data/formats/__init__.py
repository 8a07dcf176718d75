"""Turns the bytes of a piece into records."""
