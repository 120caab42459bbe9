"""Compile for TPUs and GPUs that aren't there, and read the programs. `run.sh` starts it."""
