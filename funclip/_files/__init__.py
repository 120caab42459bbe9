"""Where runs are kept: our own formats, and other tools' logs."""
