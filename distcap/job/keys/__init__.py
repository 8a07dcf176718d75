"""The sections of a job file, from which docs/job-file.md's tables are written."""
