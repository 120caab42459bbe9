"""One object that owns a clipper's state, and takes gradients through the four steps."""
