"""The formats that are lines of text: plain text, JSON, CSV, TSV and FASTA."""
