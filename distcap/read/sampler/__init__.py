"""`Activations.batches`: the order of an epoch's rows, each rank's part of it, and the shuffle buffer."""
