"""From a source to pieces, documents and sequences. Knows no model."""
