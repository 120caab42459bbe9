"""What it takes to stand in for an optimizer."""
