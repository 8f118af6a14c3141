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
from torch.nn.functional import cross_entropy

from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="default: one made from Python's own documentation")
parser.add_argument("--out", type=Path, default=Path("data/plain-loop"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--micro-batch-tokens", type=int, default=1024, help="what fits on a device")
args = parser.parse_args()

gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if gpu else torch.device("cpu")
distributed = "RANK" in os.environ
if distributed:
    dist.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
is_main = not distributed or dist.get_rank() == 0

if is_main:
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.store:
        records = [{"text": text} for text in topics.values()]
        prepare(records, args.out / "store", tokenizer="bytes")
if distributed:
    dist.barrier()

dataset = HDF5Dataset(args.store or args.out / "store", style="shifted")
if dataset.store.info()["unit"] == "documents":
    dataset = dataset.pack(args.seq_len)
# With a global batch size, a step makes the same update on any number of ranks.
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
    if is_main:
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
    for update in loader.updates(micro_batch_tokens=args.micro_batch_tokens):
        optimizer.zero_grad()
        loss = torch.zeros((), device=device)
        for batch in update:
            logits = wrapped(batch["input_ids"]).transpose(1, 2)
            summed = cross_entropy(logits, batch["shift_labels"], reduction="sum")
            (summed / update.targets_per_rank).backward()  # DDP averages the ranks' gradients
            loss += summed.detach() / max(update.targets, 1)
        optimizer.step()
        if distributed:
            dist.all_reduce(loss)
        done = loader.step >= args.steps
        if is_main and (done or loader.step % 10 == 0):
            print(f"{loader.step} steps: loss {loss.item():.3f}")
            save()
        if done:
            break

if distributed:
    dist.destroy_process_group()
