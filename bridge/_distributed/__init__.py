"""Gradients across ranks: DTensors, process groups and collectives."""
