"""A whole output: which shards are finished, merging, verifying and reading them."""
