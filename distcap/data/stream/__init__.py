"""Runs for each lane: records to documents, shuffled, tokenised and built into samples."""
