"""The steps, put together as optax transformations."""
