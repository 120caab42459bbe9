"""A run as a table, and what its rows mean."""
