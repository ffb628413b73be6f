"""From SQL text to a bound query, and what its expressions mean."""
