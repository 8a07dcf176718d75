"""Runs once a job: pins the source and the tokenizer, partitions the lanes, and estimates the volume."""
