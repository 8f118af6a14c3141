"""Train with Lightning. A second run resumes the first.

python examples/with_lightning.py [STORE] [--devices 2]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.loaders.lightning import RestartableCallback
from h5store.preprocess import prepare


class Bigram(lightning.LightningModule):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(vocabulary, 32), torch.nn.Linear(32, vocabulary)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(input_ids))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = self(batch["input_ids"])
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["shift_labels"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="default: one made from Python's own documentation")
parser.add_argument("--out", type=Path, default=Path("data/with-lightning"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

if not args.store:  # Lightning starts the other ranks later, and they find the store finished
    records = [{"text": text} for text in topics.values()]
    args.store = prepare(records, args.out / "store", tokenizer="bytes")

dataset = HDF5Dataset(args.store, style="shifted")
if dataset.store.info()["unit"] == "documents":
    dataset = dataset.pack(args.seq_len)
loader = RestartableDataLoader(dataset, global_batch_size=16, shuffle=True, seed=1)

torch.manual_seed(0)
saving = ModelCheckpoint(args.out, "last", every_n_train_steps=10, enable_version_counter=False)
trainer = lightning.Trainer(
    max_steps=args.steps,
    devices=args.devices,
    callbacks=[RestartableCallback(), saving],
    logger=False,
)
last = args.out / "last.ckpt"
model = Bigram(dataset.store.info()["tokenizer"]["vocab_size"])
trainer.fit(model, loader, ckpt_path=last if last.exists() else None)
