"""Finds sites by watching how tensors flow through one pass of the model."""
