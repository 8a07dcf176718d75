"""Decodes images and sound."""
