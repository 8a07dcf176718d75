"""What is timed. Each function sets up once, and returns the function that does one run."""
