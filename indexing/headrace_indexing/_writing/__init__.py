"""From tasks to packs, index rows and one commit."""
