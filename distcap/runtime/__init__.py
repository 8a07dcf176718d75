"""A rank: its feed of shards to write, the engine that computes their rows, and the sink that takes them."""
