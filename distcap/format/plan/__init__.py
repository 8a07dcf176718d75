"""The records of job.json: what is decided once for a job."""
