"""The statistics hierarchy, read on demand."""
