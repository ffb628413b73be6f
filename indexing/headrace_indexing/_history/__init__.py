"""What versions there have been, their names, and the ways between them."""
