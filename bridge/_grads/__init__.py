"""What a gradient is in memory; measuring it; multiplying it."""
