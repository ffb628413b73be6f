"""From a set of windows to training batches."""
