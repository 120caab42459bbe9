"""Beside the engine: what tells the user what its steps did."""
