"""From SQL to a set of windows."""
