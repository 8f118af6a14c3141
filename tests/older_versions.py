"""A pytest plugin for `make test-oldest`. With transformers 5, it is not loaded.

The tests are written for the newest libraries. This gives transformers 4 the newer names and
defaults that the tests use and h5store does not, and skips what cannot hold there.
"""

import functools

import pytest
import transformers

from h5store.loaders import huggingface

SKIPPED = {
    "test_files_that_do_not_hold_their_own_data_are_refused[virtual]": (
        "h5py 3.12 writes an empty virtual layout as a plain dataset"
    ),
    "test_a_difference_from_tokenizer_json_is_reported": (
        "transformers 4 follows tokenizer.json, so there is no difference"
    ),
    "test_unlike_rows_come_back_from_load_dataset_as_written": "datasets 4.1 refuses such rows",
    "test_unlike_rows_render_as_written_in_any_order_and_from_parquet": (
        "pyarrow 21 sorts the keys while the test writes its input"
    ),
    "test_these_fail[bloom": "this Bloom raises an error of its own for cu_seq_lens_q",
    "test_unpacked_rows_train_with_the_padding_collator": (
        "this Trainer divides the loss by the labels before the shift"
    ),
    "test_boundaries_and_labels_reach_the_model[stock]": "h5store refuses this Trainer's collator",
    "test_a_model_that_lets_documents_see_each_other_is_refused": "this Bloom raises its own error",
    "test_the_trained_model_of_a_lightning_module": "this Bloom raises its own error",
    "test_the_trainers_grouping_by_length": "these TrainingArguments have no such setting",
    "test_a_full_size_model_without_its_weights": "this GPT-OSS leaks, and is rightly refused",
    "test_ties_between_unigram_scores": "the expected ids are those of transformers 5",
    "test_a_unigram_tokenizer_keeps_its_scores": "the same",
    "test_the_jax_example": "JAX is not installed",
    "test_the_reference_is_current": "this typer loses the help of arguments",
}


def skipping(reason):
    return lambda *_, **__: pytest.skip(reason)


# A test is skipped where it first uses one of these. No exception counts as a skip.
huggingface.check_version = skipping("RestartableTrainer needs transformers 5")
for name in ("BertTokenizer", "GemmaTokenizer", "GPT2Tokenizer", "LlamaTokenizer"):
    setattr(type(transformers), name, skipping("transformers 4 builds tokenizers from files alone"))

for name in ("CLIPImageProcessor", "Idefics3ImageProcessor", "LlavaImageProcessor"):
    # On the class, as the module replaces itself.
    setattr(type(transformers), f"{name}Pil", getattr(transformers, name))

_apply_chat_template = transformers.PreTrainedTokenizerBase.apply_chat_template


@functools.wraps(_apply_chat_template)
def apply_chat_template(*arguments, **options):
    options.setdefault("return_dict", options.get("tokenize", True))
    return _apply_chat_template(*arguments, **options)


transformers.PreTrainedTokenizerBase.apply_chat_template = apply_chat_template


def pytest_collection_modifyitems(items):
    for item in items:
        for start, reason in SKIPPED.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.skip(reason))
