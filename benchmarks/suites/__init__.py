"""Each module here has `WORKLOADS`: functions of a `Runner`, by name."""
