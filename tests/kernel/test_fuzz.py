import runpy
import shutil
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_damaged_input_causes_no_bad_access():
    pytest.importorskip("h5store.kernel.compiled")
    result = runpy.run_path(str(Path(__file__).with_name("fuzz.py")))["sanitized_run"](1500)
    if result is None:
        pytest.skip("needs AddressSanitizer")
    assert (result.returncode, result.stderr) == (0, "")
    done = [int(line.split()[1]) for line in result.stdout.splitlines()]
    assert len(done) == 6 and min(done) > 200
