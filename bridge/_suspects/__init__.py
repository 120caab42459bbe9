"""Which examples had the largest gradients, from the backward pass that a run makes anyway."""
