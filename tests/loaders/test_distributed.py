"""Real processes in a gloo group, killed in mid-epoch and resumed on another number of them."""

import json
import os
import signal
import subprocess
import sys

from made import numbers

from h5store.loaders import HDF5Dataset, RestartableDataLoader

TRAIN = """
import json, os, signal, sys
from pathlib import Path
import torch.distributed as dist
from h5store.loaders import HDF5Dataset, RestartableDataLoader

rank, world_size, workers, last = map(int, sys.argv[1:])
dataset = HDF5Dataset("s")
loader = RestartableDataLoader(dataset, global_batch_size=6, shuffle=True, num_workers=workers)
dist.init_process_group("gloo", f"file://{os.getcwd()}/{last}", rank=rank, world_size=world_size)
saved = Path("state.json")
if saved.exists():
    loader.load_state_dict(json.loads(saved.read_text()))
for epoch in range(loader.epoch, 3):
    for batch in loader:
        found = [None] * world_size
        dist.all_gather_object(found, (batch["value"].tolist(), loader.state_dict()))
        assert all(state == found[0][1] for _, state in found)
        if not rank:
            print(json.dumps([value for values, _ in found for value in values]), flush=True)
            saved.write_text(json.dumps(loader.state_dict()))
        if loader.step == last:
            dist.barrier()
            os.killpg(0, signal.SIGKILL)  # this rank and its workers
dist.destroy_process_group()
"""


def run(folder, world_size, workers, last):
    """Return rank 0's exit status and the global batches."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", TRAIN, *map(str, (rank, world_size, workers, last))],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        for rank in range(world_size)
    ]
    try:
        outputs = [process.communicate(timeout=250)[0] for process in ranks]
    finally:
        for process in ranks:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
    return ranks[0].returncode, [json.loads(line) for line in outputs[0].splitlines()]


def test_a_killed_run_goes_on_exactly_with_other_ranks_and_workers(tmp_path):
    loader = RestartableDataLoader(HDF5Dataset(numbers(tmp_path / "s", 28, shard_rows=5)), 6, True)
    unbroken = [batch["value"].tolist() for _ in range(3) for batch in loader]
    status, before = run(tmp_path, world_size=2, workers=2, last=7)
    assert status and before == unbroken[:7]
    assert run(tmp_path, world_size=3, workers=0, last=0) == (0, unbroken[7:])
