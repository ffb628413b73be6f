"""The way from files to a commit, step by step."""
