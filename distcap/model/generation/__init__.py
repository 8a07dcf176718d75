"""`generation`: the model writes responses, in batches and with a cache of keys and values."""
