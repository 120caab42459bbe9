"""Gradients as memory: how they are found, measured, multiplied and shown to XLA."""
