"""Train on preference pairs with TRL's DPOTrainer. A second run resumes the first.

python examples/dpo.py [STORE] [--model NAME]
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOConfig

from h5store.loaders import HDF5Dataset, RestartableDataLoader, evaluation_loader
from h5store.loaders.huggingface import RestartableDPOTrainer
from h5store.preprocess import prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="of preference pairs; default: small sums")
parser.add_argument("--model", help="a model with the store's tokenizer; default: a tiny Llama")
parser.add_argument("--out", type=Path, default=Path("data/dpo"))
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

config = DPOConfig(
    str(args.out),
    max_steps=args.steps,
    learning_rate=5e-7 if args.model else 3e-3,
    logging_steps=5,
    eval_strategy="steps",
    save_steps=5,
    save_total_limit=2,
    report_to=[],
    bf16=torch.accelerator.is_available(),
    use_cpu=not torch.accelerator.is_available(),  # or CPU ranks would not work together
)

transformers.set_seed(0)
if args.model:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    tiny = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(tiny)

if not args.store:
    pairs = [
        {"prompt": f"{a} + {b} =", "chosen": f" {a + b}", "rejected": " no idea"}
        for a in range(8)
        for b in range(8)
    ]
    args.store = args.out / "store"
    with config.main_process_first(local=False):
        prepare(pairs, args.store, tokenizer=tokenizer)

parts = HDF5Dataset(args.store).split({"train": 0.9, "val": 0.1}, by="content")
reference = copy.deepcopy(model)
trainer = RestartableDPOTrainer(
    model,
    reference,
    config,
    train_loader=RestartableDataLoader(parts["train"], global_batch_size=4, shuffle=True, seed=1),
    eval_loader=evaluation_loader(parts["val"], batch_size=4),
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
