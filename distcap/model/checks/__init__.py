"""Holds batching, optimisations and stored rows to what the plain model gives."""
