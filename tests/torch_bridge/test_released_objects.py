"""Wrappers and clippers that version 0.2 pickled go on as they would have there."""

import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import saved_objects

RELEASE = "b90f68c6ab8cedf552dd662faa412af1aaf59cf9"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By the release's own code: a pickle that holds functions fits only one version of Python."""
    pytest.importorskip("torchrec", exc_type=ImportError)
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", "-o", folder / "code.tar", RELEASE, "funclip", "bridge"]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(folder / "code.tar") as code:
        code.extractall(folder, filter="data")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, saved_objects.__file__, folder], env=environment, check=True)
    return folder


@pytest.mark.filterwarnings("ignore")  # torchrec warns when it is imported
@pytest.mark.parametrize("name", saved_objects.OBJECTS)
def test_the_next_step_is_the_same(written, name):
    saved, expected = pickle.loads((written / f"{name}.pickle").read_bytes())
    assert b"funclip.bridge._binding" in saved
    model, owner = pickle.loads(saved)
    found = saved_objects.step(model, owner, saved_objects.AFTER)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)
