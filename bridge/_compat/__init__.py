"""Every lean on another library's insides. tests/torch_bridge/test_compat.py pins each."""
