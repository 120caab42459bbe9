"""Per-example clipping, without a gradient for each example."""
