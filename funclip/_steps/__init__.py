"""The four steps of every clipper: measure, combine, decide and apply."""
