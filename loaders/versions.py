"""Trainers whose private methods h5store overrides, and which differ in older versions."""

from importlib import metadata

from packaging.version import Version

from h5store.errors import UsageError

_OLDEST = {"transformers": "5.21", "trl": "1.14.2"}  # pyproject.toml's trainer extra has the first


def check_version(library: str) -> None:
    installed, oldest = metadata.version(library), _OLDEST[library]
    if Version(installed).release < Version(oldest).release:
        raise UsageError(
            f"h5store's trainers need {library} {oldest} or later, and {installed} is installed. "
            f"Run pip install '{library}>={oldest}'. The rest of h5store works with this version."
        )
