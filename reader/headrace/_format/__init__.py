"""The storage format: what the writer and the reader must agree on."""
