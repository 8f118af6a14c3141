"""A plain training loop that can be killed at any moment, and resumed on any number of ranks.

python examples/plain_loop.py [STORE]
torchrun --nproc-per-node 2 examples/plain_loop.py [STORE]
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="default: one made from Python's own documentation")
parser.add_argument("--out", type=Path, default=Path("data/plain-loop"))
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if gpu else torch.device("cpu")
if distributed := "RANK" in os.environ:
    dist.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
first = not distributed or dist.get_rank() == 0

if first:
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.store:
        records = [{"text": text} for text in topics.values()]
        prepare(records, args.out / "store", tokenizer="bytes", seq_len=128)
if distributed:
    dist.barrier()

dataset = HDF5Dataset(args.store or args.out / "store", style="shifted")
# With a global batch size, a step holds the same samples on any number of ranks.
loader = RestartableDataLoader(dataset, global_batch_size=16, shuffle=True, seed=1, device=device)

torch.manual_seed(0)
vocabulary = dataset.store.info()["tokenizer"]["vocab_size"]
model = torch.nn.Sequential(torch.nn.Embedding(vocabulary, 32), torch.nn.Linear(32, vocabulary))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location="cpu", weights_only=True).items():
        parts[name].load_state_dict(state)
    if first:
        print(f"resumed at step {loader.step}")
wrapped = torch.nn.parallel.DistributedDataParallel(model) if distributed else model


def save() -> None:
    """All parts go in one file, which replaces the last only once it is whole."""
    draft = checkpoint.with_suffix(".tmp")
    with open(draft, "wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, checkpoint)
    # A copy for `h5store trace`, which reads JSON alone.
    (args.out / "h5store_loader.json").write_text(json.dumps(loader.state_dict()))


while loader.step < args.steps:
    for batch in loader:
        logits = wrapped(batch["input_ids"])
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["shift_labels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        done = loader.step >= args.steps
        if first and (done or loader.step % 10 == 0):
            print(f"{loader.step} steps: loss {loss.item():.3f}")
            save()
        if done:
            break

if distributed:
    dist.destroy_process_group()
