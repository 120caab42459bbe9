"""Where XLA runs for a device, and how values get there and back."""
