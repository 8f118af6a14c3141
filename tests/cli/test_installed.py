"""The package as users get it: built into a wheel, and run outside the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from made import command

ROOT = Path(__file__).parents[2]


def installed(folders, **environment):
    source, site = folders.mktemp("source"), folders.mktemp("site")
    for name in ("h5store", "preprocess", "loaders"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True, capture_output=True, env=os.environ | environment)
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return installed(tmp_path_factory)


def loading_path(site, **environment):
    """Read a store with nothing but the installed copy, and return what `info` says of loading."""
    store, paths = (
        ROOT / "tests" / "data" / "store-v2",
        os.pathsep.join(map(str, [site, *sys.path])),
    )
    environment = os.environ | {"PYTHONPATH": paths, "H5STORE_NO_KERNEL": ""} | environment
    line = [sys.executable, "-S", "-m", "h5store", "info", store]  # -S: no editable install
    done = subprocess.run(line, cwd=site, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return next(line for line in done.stdout.splitlines() if line.startswith("loading"))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_kernel_is_built_on_the_stable_abi_and_can_be_turned_off(site):
    assert "cp311-abi3" in next(site.glob("*.dist-info/WHEEL")).read_text()
    assert "compiled kernel" in loading_path(site)
    assert "numpy (H5STORE_NO_KERNEL" in loading_path(site, H5STORE_NO_KERNEL="1")


def test_it_installs_and_works_without_a_compiler(tmp_path_factory):
    assert "was not built" in loading_path(installed(tmp_path_factory, CC="no-such-compiler"))


def test_the_wheel_holds_every_module_and_template(site):
    kinds = ".py", ".html"
    places = {
        "h5store": "h5store",
        "preprocess": "h5store/preprocess",
        "loaders": "h5store/loaders",
    }
    wanted = {
        Path(place, path.relative_to(ROOT / name))
        for name, place in places.items()
        for path in (ROOT / name).rglob("*")
        if path.suffix in kinds
    }
    assert {path.relative_to(site) for path in site.rglob("*") if path.suffix in kinds} == wanted


def test_the_demo_kills_and_resumes_a_run(site, tmp_path):
    done = command("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert "SIGKILL after step 27" in done.stdout
    assert "equal the unbroken run's" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_python_without_the_stable_abi_gets_a_wheel_without_the_kernel(monkeypatch):
    arguments = {}
    monkeypatch.setattr("setuptools.setup", arguments.update)
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    runpy.run_path(ROOT / "setup.py")
    assert (arguments["ext_modules"], arguments["options"]) == ([], {})
