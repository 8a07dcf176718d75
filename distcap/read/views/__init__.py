"""An output for people to look at: tokens with their values, and the report."""
