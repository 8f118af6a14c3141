import gc
import logging
import os
import sys
import warnings
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).parents[2] / "shared"

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DO_NOT_TRACK="1",
    OMP_NUM_THREADS="1",
)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if metadata.version("transformers").startswith("4."):
    pytest_plugins = ["older_versions"]


@pytest.fixture(scope="session", autouse=True)
def answers_stay_out_of_home(tmp_path_factory):
    os.environ["H5STORE_CACHE"] = str(tmp_path_factory.mktemp("answers"))


@pytest.fixture(scope="session")
def shared():
    """Other projects' files, which cannot be shipped here."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party sample files")
    return SHARED


@pytest.fixture(scope="session", params=["made", "real"] if SHARED.is_dir() else ["made"])
def zoo_samples(request, tmp_path_factory):
    """A folder for each kind of Model Zoo shard: made here, and Model Zoo's own where at hand."""
    if request.param == "real":
        return SHARED / "modelzoo"
    from zoo_samples import write_samples

    return write_samples(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(params=["compiled", "portable"])
def loops(request, monkeypatch):
    """Run a test on each kernel. A forked worker inherits the choice."""
    monkeypatch.setattr(
        "h5store.kernel.loops", pytest.importorskip(f"h5store.kernel.{request.param}")
    )


@pytest.fixture(scope="module")
def quick_collections():
    """The Trainer collects garbage in each run, which takes longer than a tiny model's steps."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command in this process, and return its status, output and messages."""
    from h5store import cli

    log = logging.getLogger("h5store")
    for owner, name in [(log, "handlers"), (log, "propagate"), (log, "level")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["h5store", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    yield run
    if sys.modules.get("torch", sys) is None:  # `prepare` hides it from its process
        del sys.modules["torch"]
