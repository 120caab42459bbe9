"""What every layer shares: trees, parts, orders, argument checks and the states."""
