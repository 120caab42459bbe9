"""Every Python sample in the manual and the docstrings runs."""

import doctest
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from peers import need

import funclip

torch = pytest.importorskip("torch")
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(funclip.__path__, "funclip.")]


CALLBACKS = "funclip.bridge.huggingface", "funclip.bridge.lightning"


def source_of(module):
    return Path(importlib.util.find_spec(module).origin).read_text()


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore")  # the trainers warn about the machine
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "sample"}
    for sample in samples(page):
        for package in re.findall(r"^(?:from|import) (\w+)", sample, re.MULTILINE):
            need(package)
        exec(compile(sample, page.name, "exec"), names)


@pytest.mark.parametrize("module", [x for x in MODULES if ">>>" in source_of(x)])
def test_the_samples_in_docstrings_print_what_they_show(module):
    from funclip import bridge

    names = dict(jax=jax, jnp=jnp, optax=optax, torch=torch, funclip=funclip, bridge=bridge)  # noqa: C408
    result = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert result.attempted > 0
    assert result.failed == 0


def test_the_site_builds_strictly_and_has_every_public_name(tmp_path):
    from funclip import bridge

    need("mkdocstrings")
    command = sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path
    subprocess.run(command, cwd=ROOT, check=True)
    anchors = set(re.findall(r'id="([\w.]+)"', (tmp_path / "docs" / "api.html").read_text()))
    names = {f"{module.__name__}.{name}" for module in (funclip, bridge) for name in module.__all__}
    assert not (names | {f"{module}.ClipCallback.stabilize" for module in CALLBACKS}) - anchors


def test_no_folder_is_missing_from_the_map():
    mapped = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "contributing.md").read_text()))
    folders = {path.parent.name for path in ROOT.glob("*/_*/__init__.py")}
    assert {"_base", "_engine"} <= folders <= mapped
