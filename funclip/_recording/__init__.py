"""What feeds a run: a `History`, and the journal of a torch optimizer."""
