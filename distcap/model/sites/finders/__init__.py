"""Each finds one kind of thing in a trace: the blocks, or some of a block's sites."""
