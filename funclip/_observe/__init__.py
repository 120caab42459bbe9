"""What the clippers did, read from an optimizer's state."""
