"""When a run was hurt, where, and what to try. NumPy on the host, for both frameworks."""
