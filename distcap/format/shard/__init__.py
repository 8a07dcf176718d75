"""One shard: its samples, tar, receipt and statistics."""
