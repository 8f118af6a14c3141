"""The inner loops of loading: `compiled.py` where the C code was built, and else `portable.py`.

Both have the same functions, and callers reach them through `kernel.loops`.
"""

import os
from typing import TYPE_CHECKING

from h5store.kernel import portable


def _choose() -> tuple[object, str]:
    if os.environ.get("H5STORE_NO_KERNEL", "0") not in ("", "0"):
        return portable, "numpy (H5STORE_NO_KERNEL is set)"
    try:
        from h5store.kernel import compiled
    except ImportError:
        advice = "install h5store where there is a C compiler"
        return portable, f"numpy (the kernel was not built; {advice})"
    if not compiled.HASH:
        return portable, "numpy (the kernel cannot call this build of xxhash)"
    return compiled, "compiled kernel"


if TYPE_CHECKING:
    loops, PATH = portable, ""
else:
    loops, PATH = _choose()
