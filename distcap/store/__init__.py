"""The stored format: plan, shards, receipts and manifest, on any filesystem. Needs no torch."""
