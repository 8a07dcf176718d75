"""One small interface to every kind of storage: local disks, S3, and the rest of fsspec."""
