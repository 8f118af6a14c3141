"""Quantize a model to 4 bits with llm-compressor, calibrated on rows that h5store chooses.

    python examples/calibrate.py OUT [MODEL] [DATA]

With no model, it builds a tiny one. llm-compressor pins its own transformers, so give it a
virtual environment of its own: pip install llmcompressor .
"""

import sys
from pydoc_data.topics import topics

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from h5store.loaders import calibration_loader


def tiny_model(folder):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main(out, name=None, data=None):
    name = name or tiny_model(f"{out}-original")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)

    # oneshot reads all of a loader and ignores its own sample count, so the count is set here.
    loader = calibration_loader(
        data or list(topics.values()),
        tokenizer,
        num_samples=32,
        seq_len=256,
        batch_size=4,
        full_rows=True,
    )
    recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, dataset=loader, recipe=recipe, output_dir=out)
    print(f"Calibrated on {len(loader.dataset)} rows from {len(loader.texts)} texts: {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
