"""The job file: its keys, overrides and fingerprint."""
