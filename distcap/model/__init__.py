"""Loading a model, finding its sites and running it. Knows no output."""
