"""Fine-tune on packed conversations with transformers' Trainer. A second run resumes the first.

python examples/chat_trainer.py [STORE] [--model NAME]
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from h5store.loaders import HDF5Dataset, RestartableDataLoader, evaluation_loader
from h5store.loaders.huggingface import RestartableTrainer
from h5store.preprocess import prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="default: one made of small sums")
parser.add_argument("--model", help="a model with the store's tokenizer; default: a tiny Llama")
parser.add_argument("--out", type=Path, default=Path("data/chat-trainer"))
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--seq-len", type=int, default=192)
args = parser.parse_args()

training = transformers.TrainingArguments(
    str(args.out),
    max_steps=args.steps,
    gradient_accumulation_steps=2,
    learning_rate=2e-5 if args.model else 3e-3,
    logging_steps=10,
    eval_strategy="steps",
    save_steps=10,
    save_total_limit=2,
    report_to=[],
    use_cpu=not torch.accelerator.is_available(),  # or CPU ranks would not work together
)

if not args.store:
    chats = [
        [
            {"role": "user", "content": f"What is {a} + {b}?"},
            {"role": "assistant", "content": f"It is {a + b}."},
        ]
        for a in range(20)
        for b in range(20)
    ]
    records = [{"messages": chat} for chat in chats]
    args.store = args.out / "store"
    with training.main_process_first(local=False):
        prepare(records, args.store, tokenizer="bytes")

dataset = HDF5Dataset(args.store)
parts = dataset.split({"train": 0.9, "val": 0.1}, by="content")
train, validation = parts["train"], parts["val"]
if dataset.store.info()["unit"] == "documents":  # split first, so that no chat is on both sides
    train = train.pack(args.seq_len, "best-fit")

transformers.set_seed(0)
if args.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
else:
    tokenizer = None
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vocabulary = dataset.store.info()["tokenizer"]["vocab_size"]
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)

trainer = RestartableTrainer(
    model,
    training,
    train_loader=RestartableDataLoader(train, global_batch_size=4, shuffle=True, seed=1),
    eval_loader=evaluation_loader(validation, batch_size=4),
    processing_class=tokenizer,  # it is compared with the store's
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
