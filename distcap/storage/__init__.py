"""Folders on disk, S3 and other filesystems, and retries. Knows no format."""
