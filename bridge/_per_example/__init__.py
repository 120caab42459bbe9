"""Each example's gradient, from one backward pass of an unmodified model."""
