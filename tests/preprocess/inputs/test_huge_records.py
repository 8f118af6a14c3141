"""A record that does not fit in memory gets a message."""

import resource
import sys

import pytest
import zstandard
from made import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1_500_000 << 10,) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [100, 3000])
def test_a_record_too_large_for_the_memory_limit_is_explained(tmp_path, monkeypatch, megabytes):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread takes address space
    path = tmp_path / "a.jsonl.zst"
    frames = [b'{"text": "', b"word " * 200_000, b'"}\n']
    start, middle, end = map(zstandard.compress, frames)
    path.write_bytes(start + middle * megabytes + end)
    flags = ["--tokenizer", "bytes", "--seq-len", "256", "--workers", "1"]
    done = command("prepare", path, "--out", tmp_path / "out", *flags, preexec_fn=limit_memory)
    if done.returncode == 0 and megabytes == 100:  # it is near the limit, and may fit
        assert "100,000,001 kept" in done.stdout
    else:
        assert done.returncode == 1
        assert "a.jsonl.zst: a record is" in done.stderr
        assert "Traceback" not in done.stderr
