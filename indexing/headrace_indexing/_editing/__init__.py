"""Changes to the steps that a dataset has: where they go, and the rows that follow them."""
