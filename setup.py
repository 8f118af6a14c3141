"""The parts of the build that pyproject.toml cannot state."""

import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup

# A user's own preprocess.py would shadow a top-level package, so these install under h5store.
INNER = ["preprocess", "loaders"]
inner_packages = find_packages(include=[f"{name}*" for name in INNER])

kernel = Extension(
    "h5store.kernel.native",
    sorted(glob("h5store/kernel/*.c")),
    depends=["h5store/kernel/kernel.h"],
    extra_compile_args=["-O3", "-fvisibility=hidden"],
    optional=True,  # where it cannot be compiled, the install goes on without it
    py_limited_api=True,
)
has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    packages=find_packages(include=["h5store*"]) + [f"h5store.{name}" for name in inner_packages],
    package_dir={"h5store": "h5store"} | {f"h5store.{name}": name for name in INNER},
    ext_modules=[kernel] if has_stable_abi else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if has_stable_abi else {},
)
