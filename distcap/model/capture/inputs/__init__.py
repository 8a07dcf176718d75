"""What goes into a model: an adapter for each kind of input."""
