"""The package as users get it: built into a wheel, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from made import command

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("h5store", "preprocess", "loaders"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True, capture_output=True)
    return site


def test_the_wheel_holds_every_module(site):
    places = {
        "h5store": "h5store",
        "preprocess": "h5store/preprocess",
        "loaders": "h5store/loaders",
    }
    wanted = {
        Path(place, path.relative_to(ROOT / name))
        for name, place in places.items()
        for path in (ROOT / name).rglob("*.py")
    }
    assert {path.relative_to(site) for path in site.rglob("*.py")} == wanted


def test_the_demo_kills_and_resumes_a_run(site, tmp_path):
    done = command("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert "SIGKILL after step 27" in done.stdout
    assert "equal the unbroken run's" in done.stdout
    assert list(tmp_path.iterdir()) == []
