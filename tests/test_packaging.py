"""The installed product, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAIN_JOB = """
import importlib.metadata, importlib.util, pathlib, torch, funclip
from funclip import bridge
home = pathlib.Path(funclip.__file__).parent
assert home.parent == pathlib.Path.cwd() and (home / "py.typed").exists()
assert importlib.util.find_spec("bridge") is None
assert importlib.metadata.version("funclip") == funclip.__version__
weight = torch.zeros(2, requires_grad=True)
weight.grad = torch.tensor([3.0, 4.0])
assert bridge.Clipper(weight, funclip.clip_by_global_norm(1.0))() == 5
"""
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import funclip
assert funclip.global_norm([3.0, 4.0]) == 5
try:
    from funclip import bridge
except ModuleNotFoundError as error:
    print(error)
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(route, tmp_path):
    pytest.importorskip("torch")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("funclip", "bridge"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":  # built from the sdist, so that is tried too
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        target = next(source.glob("dist/*.whl"))
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            run(*git, *arguments, cwd=source)
        target = f"git+{source.as_uri()}"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--target", site
    run(sys.executable, "-m", "pip", "install", *options, target, cwd=tmp_path)
    run(sys.executable, "-c", MAIN_JOB, cwd=site)


def test_the_core_needs_no_torch_and_the_bridge_says_what_to_install(tmp_path):
    assert "pip install torch" in run(sys.executable, "-c", WITHOUT_TORCH, cwd=tmp_path)
