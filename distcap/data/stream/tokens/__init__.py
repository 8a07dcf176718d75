"""Gives documents their tokens."""
