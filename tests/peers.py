import importlib
import os
import warnings

import pytest

MISSING = "needs the optional package"


def need(name):
    """An optional package. Without it a test skips, unless all of them should be installed."""
    with warnings.catch_warnings(action="ignore"):
        if os.environ.get("FUNCLIP_TEST_STACKS"):
            return importlib.import_module(name)
        return pytest.importorskip(name, reason=f"{MISSING} {name}")
