"""How datasets and selections show in a notebook."""
