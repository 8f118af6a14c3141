"""Train a tiny language model in JAX, with no torch. A second run goes on where the first stopped.

python examples/with_jax.py [STORE]
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

from h5store.numpy import Dataset, Loader
from h5store.preprocess import prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="default: one made from Python's own documentation")
parser.add_argument("--out", type=Path, default=Path("data/with-jax"))
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

args.out.mkdir(parents=True, exist_ok=True)
records = [{"text": text} for text in topics.values()]
store = args.store or prepare(records, args.out / "store", tokenizer="bytes")

# Every batch has one shape, so the step is compiled once.
dataset = Dataset(store, style="shifted").pack(128)
loader = Loader(dataset, batch_size=16, shuffle=True, seed=1, drop_last=True)

vocabulary = dataset.store.info()["tokenizer"]["vocab_size"]
weights = {
    "embedding": jax.random.normal(jax.random.key(0), (vocabulary, 32)),
    "output": jnp.zeros((32, vocabulary)),
}
checkpoint = args.out / "checkpoint.npz"
if checkpoint.exists():
    with np.load(checkpoint) as saved:
        weights = {name: jnp.asarray(saved[name]) for name in weights}
        loader.load_state_dict(json.loads(str(saved["loader"])))
    print(f"resumed at step {loader.step}")


def loss_of(weights, batch):
    logits = weights["embedding"][batch["input_ids"]] @ weights["output"]
    targets = jnp.maximum(batch["shift_labels"], 0)[..., None]
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets, axis=-1)[..., 0]
    return -(chosen * batch["loss_mask"]).sum() / batch["loss_mask"].sum()


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda value, gradient: value - 0.5 * gradient, weights, gradients), loss


def save():
    """The weights and the loader's state go in one file, which replaces the last once whole."""
    draft = checkpoint.with_name("draft.npz")
    np.savez(draft, loader=json.dumps(loader.state_dict()), **weights)
    draft.replace(checkpoint)


while loader.step < args.steps:
    for batch in loader:
        weights, loss = train_step(weights, batch)
        done = loader.step >= args.steps
        if done or loader.step % 10 == 0:
            print(f"{loader.step} steps: loss {loss:.3f}")
            save()
        if done:
            break
