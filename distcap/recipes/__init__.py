"""Training that uses the hooks."""
