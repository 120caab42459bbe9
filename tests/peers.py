import importlib
import os
import warnings

import pytest


def need(name):
    """An optional package. Without it a test skips, but never in CI, which installs them all."""
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
