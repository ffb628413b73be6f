"""Bytes from any store: options, transports, the fetcher and the Delta log."""
