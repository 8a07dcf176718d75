"""The plan: making it, claiming an output for it, and dividing its lanes into shards and slices."""
