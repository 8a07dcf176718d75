"""`model.edits`: vectors that are added or projected out, and sites that are zeroed."""
