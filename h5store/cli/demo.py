"""The demo: a run that is killed and resumed ends exactly as an unbroken one does."""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from h5store.errors import Error
from h5store.inspection.description import describe
from h5store.preprocess import prepare

_STEPS, _SAVE_EVERY, _KILL_AFTER = 60, 10, 27
_SEQ_LEN = 128


def run() -> None:
    """Prepare some text, train on it, kill the training, resume it, and compare."""
    from pydoc_data.topics import topics

    with tempfile.TemporaryDirectory(prefix="h5store-demo-") as temporary:
        folder = Path(temporary)
        print("1. Prepare Python's own help texts, as whole documents.\n")
        records = [{"text": text} for text in topics.values()]
        store = prepare(records, folder / "store", tokenizer="bytes")
        print(describe(store.info()), flush=True)

        print(f"\n2. Pack them into rows of {_SEQ_LEN} tokens as they are loaded.")
        print(f"   Train a tiny model for {_STEPS} steps, twice. Kill one of the two runs.")
        with (
            _start(folder, "unbroken", 0) as unbroken,
            _start(folder, "broken", 2, _KILL_AFTER) as broken,
        ):
            before = _lines(broken, _KILL_AFTER)
            os.killpg(broken.pid, signal.SIGKILL)
            print(f"   SIGKILL after step {len(before)}, with 2 loader workers.", flush=True)
            with _start(folder, "broken", 1) as resumed:
                expected, after = _lines(unbroken, _STEPS + 1), _lines(resumed, None)
    saved = _STEPS + 1 - len(after)
    print(f"\n3. Resumed from the checkpoint of step {saved}, with 1 loader worker.")
    losses = [line.split()[1] for line in (before[0], after[-2])]
    print(f"   The loss went from {losses[0]} to {losses[1]}.\n")
    if not 0 < saved <= len(before) or before[:saved] + after != expected:
        raise Error("The resumed run differs from the unbroken one.")
    print(f"All {_STEPS} batches and the final weights ({after[-1]}) equal the unbroken run's.")


def _start(folder: Path, name: str, workers: int, wait_after: int = 0) -> "subprocess.Popen[str]":
    arguments = [folder / "store", folder / f"{name}.pt", workers, wait_after]
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    pipes = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, start_new_session=True)


def _lines(process: "subprocess.Popen[str]", count: int | None) -> list[str]:
    assert process.stdout
    lines = []
    for line in process.stdout:
        lines.append(line.strip())
        if len(lines) == count:
            return lines
    if process.wait() or count:
        raise Error(f"A training process ended with status {process.returncode}.")
    return lines


def _train(store: str, checkpoint: str, workers: int, wait_after: int) -> None:
    """Print a digest of each batch with its loss, then one of the weights."""
    import torch
    from torch.nn.functional import cross_entropy

    from h5store.loaders import HDF5Dataset, RestartableDataLoader

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Embedding(257, 32), torch.nn.Linear(32, 257))
    dataset = HDF5Dataset(store, style="shifted").pack(_SEQ_LEN)
    loader = RestartableDataLoader(dataset, batch_size=8, shuffle=True, seed=1, num_workers=workers)
    if os.path.exists(checkpoint):
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    for update in loader.updates(micro_batch_tokens=4 * _SEQ_LEN):
        loss = 0.0
        for batch in update:
            logits, labels = model(batch["input_ids"]).transpose(1, 2), batch["shift_labels"]
            share = cross_entropy(logits, labels, reduction="sum") / update.targets_per_rank
            share.backward()
            loss += share.item()
        with torch.no_grad():  # by hand, since torch.optim takes seconds to import
            for weights in model.parameters():
                assert weights.grad is not None
                weights.sub_(weights.grad, alpha=2)
        model.zero_grad()
        if loader.step % _SAVE_EVERY == 0:
            saved = {"model": model.state_dict(), "loader": loader.state_dict()}
            torch.save(saved, f"{checkpoint}~")
            os.replace(f"{checkpoint}~", checkpoint)
        ids = torch.cat([batch["input_ids"] for batch in update])
        print(_digest(ids.numpy().tobytes()), f"{loss:.3f}", flush=True)
        if loader.step == wait_after:  # for the kill, so that it comes at the same step each time
            sys.stdin.read()
            return
        if loader.step == _STEPS:
            break
    print(_digest(b"".join(weights.detach().numpy().tobytes() for weights in model.parameters())))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


if __name__ == "__main__":
    _train(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
