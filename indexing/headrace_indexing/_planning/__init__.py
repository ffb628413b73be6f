"""From what files hold to a manifest and the tasks that fill it."""
