"""`distcap export`: each format is a module with an `export` function, named as in `--format`."""
