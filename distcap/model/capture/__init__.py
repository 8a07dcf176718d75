"""A batch goes through the hooked model, and comes out as encoded rows and statistics on the host."""
