"""The core's healing, on torch weights."""
