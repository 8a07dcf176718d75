"""Reads what one column of a record holds."""
