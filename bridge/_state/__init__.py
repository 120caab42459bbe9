"""What a clipper remembers: the names of its parts, its history, and checkpoints."""
