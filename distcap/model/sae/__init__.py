"""Sparse autoencoders: reading other libraries' files, and splicing one into a model."""
