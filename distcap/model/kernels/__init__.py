"""Faster ways to the same rows. The trial pass keeps those that match the plain model."""
