"""Turns hooked tensors into stored rows: choosing, encoding, statistics and the copy to the host."""
