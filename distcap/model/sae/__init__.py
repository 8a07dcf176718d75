"""Sparse autoencoders: reading other libraries' files, splicing one into a model, and those of hooks."""
