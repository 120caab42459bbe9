"""Which limit to use: small tasks on which clipping matters, each under every method."""
