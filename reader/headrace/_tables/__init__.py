"""The tables that a query joins: reading them, and running SQL on them alone."""
