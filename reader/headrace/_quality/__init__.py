"""What the index says of the data's quality."""
