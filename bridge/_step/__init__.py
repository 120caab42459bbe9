"""A step's gradients, on their way through measure, combine, decide and apply."""
