"""The declared ranges of versions."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import h5store

ROOT = Path(__file__).parents[1]


def test_the_oldest_constraints_are_the_declared_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    bounds = {}
    for requirement in map(Requirement, sum(extras, project["dependencies"])):
        [bound] = [part.version for part in requirement.specifier if part.operator in (">=", "==")]
        bounds.setdefault(requirement.name, Version(bound))
    del bounds["torch"], bounds["pyarrow"]
    first_block = (ROOT / "constraints-oldest.txt").read_text().split("\n\n")[0]
    pins = [line.split("==") for line in first_block.splitlines() if not line.startswith("#")]
    assert {name: Version(version) for name, version in pins} == bounds


def test_the_trainer_says_that_it_needs_a_newer_transformers(monkeypatch):
    from h5store.loaders.huggingface import RestartableTrainer

    monkeypatch.setattr("importlib.metadata.version", lambda _: "4.57.1")
    with pytest.raises(h5store.UsageError, match=r"need transformers 5\.21 .* 4\.57\.1 is inst"):
        RestartableTrainer(None, None, train_loader=None)
