"""A folder on S3, and the connections that write and read it quickly."""
