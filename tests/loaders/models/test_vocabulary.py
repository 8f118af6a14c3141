import copy

import pytest
from made import GPT2, SMOLLM, document_schema, documents_of, pretrained, store_of
from tiny_models import TEXTS, tiny

import h5store
from h5store.core.schema import TokenizerInfo
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader
from h5store.loaders.models.vocabulary import check_tokenizer


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm") / "store"
    return HDF5Dataset(store_of(folder, TEXTS, tokenizer=pretrained(SMOLLM), seq_len=None))


def test_too_few_embeddings_are_refused_until_they_are_resized(tmp_path):
    dataset = HDF5Dataset(store_of(tmp_path / "store", TEXTS))
    model = tiny("gpt2", vocab_size=200)
    with pytest.raises(h5store.UsageError, match=r"257 ids.*200 emb.*embeddings\(257\)"):
        dataset.for_model(model)
    model.resize_token_embeddings(257, mean_resizing=False)
    assert model(**RestartableDataLoader(dataset.for_model(model), 2).peek()).loss.isfinite()


def test_a_special_token_without_an_embedding_is_refused_only_where_it_occurs(tmp_path):
    tokenizer = TokenizerInfo(
        name="t", fingerprint="", vocab_size=258, pad_id=256, eos_id=256, special_ids=(256, 257)
    )
    store = documents_of(tmp_path, [[1, 2], [3, 257]], document_schema(tokenizer=tokenizer))
    batches = iter(RestartableDataLoader(HDF5Dataset(store).for_model(tiny("llama")), 1))
    assert next(batches)["input_ids"].tolist() == [[1, 2]]
    with pytest.raises(h5store.UsageError, match="token id 257"):
        next(batches)


def test_a_pretrained_model_with_another_eos_is_refused(smollm, tmp_path):
    model = tiny("gpt2", vocab_size=50_257, eos_token_id=50_256, name_or_path=str(tmp_path))
    with pytest.raises(h5store.UsageError, match=r"id 50256.*different vocabularies.*checked="):
        smollm.for_model(model)
    assert len(smollm.for_model(model, checked=["vocabulary"])) == len(smollm)


def test_the_tokenizer_that_lies_with_a_model_decides_whatever_its_eos(smollm, tmp_path):
    for name, eos in [(GPT2, 0), (SMOLLM, 50_256)]:
        pretrained(name).save_pretrained(tmp_path / str(eos))
    with pytest.raises(h5store.UsageError, match="another vocabulary: id 17"):
        smollm.for_model(
            tiny("gpt2", vocab_size=50_257, eos_token_id=0, name_or_path=str(tmp_path / "0"))
        )
    folder = str(tmp_path / "50256")
    model = tiny("gpt2", vocab_size=50_257, eos_token_id=50_256, name_or_path=folder)
    assert len(smollm.for_model(model)) == len(smollm)


def test_another_vocabulary_is_refused(smollm):
    with pytest.raises(h5store.Error, match="another vocabulary: id 17 is '!'"):
        check_tokenizer(Mixture({"only": smollm}), pretrained(GPT2))


def test_added_tokens_and_another_pad_token_are_fine(smollm, tmp_path):
    changed = copy.deepcopy(pretrained(SMOLLM))
    changed.add_special_tokens({"pad_token": "<padding>"})
    changed.add_tokens(["h5store"])
    check_tokenizer(smollm, changed)
    with_added = store_of(tmp_path / "store", TEXTS, tokenizer=changed)
    assert with_added.schema.tokenizer.vocab_size == len(pretrained(SMOLLM)) + 2
    check_tokenizer(HDF5Dataset(with_added), pretrained(SMOLLM))
