"""`run.take_over`: ranks that finish each other's shards."""
