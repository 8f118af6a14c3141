"""Child processes, and the ways in which the tests stop, starve and damage them and their files."""

import errno
import fcntl
import gc
import json
import multiprocessing
import os
import random
import sys
import time
import warnings

import psutil
from made import jsonl

from h5store.hashing import digest

FAST = {"tokenizer": "bytes", "seq_len": 512, "compact": True, "workers": 1}


def corpus(path, megabytes=1.3, seed=0):
    """Write long, distinct texts. 1.3 MB makes three tasks."""
    rng = random.Random(seed)
    return jsonl(path, [rng.randbytes(2500).hex() for _ in range(int(megabytes * 200))])


def contents(folder):
    """Return all that is in a folder, hidden or not: a file's bytes, or None for a folder."""
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".h5")}


def stamps(folder):
    """Return what changes when anything in a folder is written, even with the same bytes."""
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in [folder, *folder.rglob("*")]}


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rewrite(folder, change):
    """Edit a manifest as its author could, leaving a good checksum."""
    body = manifest_of(folder)
    del body["checksum"]
    change(body)
    (folder / "manifest.json").write_text(json.dumps(body | {"checksum": digest(body)}))


class Child:
    """A function running in a forked process."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._reply, send = context.Pipe(duplex=False)

        def main():
            gc.freeze()  # or the collector would copy all of the parent's pages
            try:
                outcome = function(*arguments)
            except BaseException as error:
                outcome = error
            send.send(outcome)

        self.process = context.Process(target=main)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # other tests leave threads
            self.process.start()
        send.close()

    def outcome(self):
        """Return what it returned or raised, or minus the signal that killed it."""
        try:
            assert self._reply.poll(200), "the child hangs"
            return self._reply.recv()
        except EOFError:
            self.process.join()
            return self.process.exitcode
        finally:
            self.process.join(20)
            self.process.kill()
            self._reply.close()


def forked(function, *arguments):
    return Child(function, *arguments).outcome()


def before_each_change(action):
    """For a child: call `action(n)` just before its n-th change to a folder."""
    count, pid = [0], os.getpid()

    def hook(event, arguments):
        creates = event == "open" and isinstance(arguments[2], int) and arguments[2] & os.O_CREAT
        changes = creates or event in ("os.rename", "os.remove", "os.rmdir")
        if changes and os.getpid() == pid:
            count[0] += 1
            action(count[0] - 1)

    sys.addaudithook(hook)
    return count


def count_changes(function):
    def counted():
        count = before_each_change(lambda _: None)
        function()
        return count[0]

    return forked(counted)


def break_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
