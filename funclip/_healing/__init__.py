"""A run that heals itself, by experiment."""
