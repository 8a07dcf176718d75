"""Reading an output: random access, shuffled batches and exports."""
