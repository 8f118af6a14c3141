"""Every style, packing and padding, against batches that are built one token at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made import documents_of, store_of
from transformers import GPT2Config, GPT2LMHeadModel

import h5store
from h5store import kernel
from h5store.kernel import portable
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.numpy import Dataset, Loader, Mixture

PAD, IGNORE = 256, -100
IDS = [list(range(10 * n, 10 * n + length)) for n, length in enumerate([3, 1, 7, 2, 9, 4, 5, 2])]
MASKS = [[token % 3 > 0 for token in ids] for ids in IDS]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    halves = [[token / 2 for token in ids] for ids in IDS]
    return documents_of(
        tmp_path_factory.mktemp("docs"), IDS, masks=MASKS, per_token={"half": halves}
    )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(initializer_range=1.0, **sizes)).eval()


def slow_rows(packing, width):
    """Return each sample's tokens as (id, is a target, starts a document), and the one after."""
    documents = [
        [(token, mask[place], place == 0) for place, token in enumerate(ids)]
        for ids, mask in zip(IDS, MASKS, strict=True)
    ]
    if packing is None:
        return [(document, []) for document in documents]
    streams = [[token for one in documents for token in one]] if packing == "concat" else documents
    return [
        (stream[start : start + width], stream[start + width : start + width + 1])
        for stream in streams
        for start in range(0, len(stream), width)
    ]


def slow_row(tokens, following, width, left, shifted, isolated):
    """Return a list of one dict for each column."""
    labels = [
        token if target and not (isolated and (starts or place == 0)) else IGNORE
        for place, (token, target, starts) in enumerate(tokens + following)
    ]
    padding = width - len(tokens)
    if left and padding:
        labels[0] = IGNORE
    columns, position = [], -1
    for place, (token, _, starts) in enumerate(tokens):
        position = 0 if isolated and starts else position + 1
        label = [*labels, IGNORE][place + shifted]
        columns.append({"id": token, "label": label, "real": 1, "position": position})
    for place in range(padding):
        position = place if isolated else (len(tokens) + place) * (not left)
        column = {"id": PAD, "label": IGNORE, "real": 0, "position": position}
        columns.insert(place if left else len(columns), column)
    return columns


def slow_batch(samples, width, style, isolation, left):
    shifted, isolated = style != "hf", isolation is not None
    rows = [
        slow_row(
            tokens, following * (style == "last"), width or len(tokens), left, shifted, isolated
        )
        for tokens, following in samples
    ]
    if isolation == "varlen":
        rows = [[column for row in rows for column in row]]

    def each(value):
        return [[value(column) for column in row] for row in rows]

    batch = {"input_ids": each(lambda c: c["id"]), "half": each(lambda c: c["id"] * c["real"] / 2)}
    batch["shift_labels" if shifted else "labels"] = each(lambda c: c["label"])
    if shifted:
        batch["loss_mask"] = each(lambda c: int(c["label"] != IGNORE))
    if shifted or isolated or left:
        batch["position_ids"] = each(lambda c: c["position"])
    if not (shifted or isolated):
        batch["attention_mask"] = each(lambda c: c["real"])
    if isolated:
        flat = [position for row in batch["position_ids"] for position in row]
        edges = [place for place, position in enumerate([*flat, 0]) if position == 0]
        batch |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
        batch |= {"max_length_q": max(flat) + 1, "max_length_k": max(flat) + 1}
        batch |= {} if shifted else {"use_cache": False}
    if isolation == "varlen":
        batch["seq_idx"] = [
            [sum(edge <= place for edge in edges) - 1 for place in range(len(flat))]
        ]
    return batch


@given(
    st.sampled_from([None, "concat", "none"]),
    st.integers(2, 10),
    st.sampled_from(["hf", "shifted", "last"]),
    st.sampled_from([None, "isolated", "varlen"]),
    st.sampled_from([1, 4]),
    st.data(),
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["compiled", "portable", "dicts"])
def test_batches_are_those_of_the_slow_way(
    store, route, packing, row, style, isolation, multiple, data
):
    options = {"keep_last_target": style == "last", "varlen": isolation == "varlen"}
    name = "hf" if style == "hf" else "shifted"
    dataset = Dataset(store, name, columns=["half"], isolate_documents=bool(isolation), **options)
    dataset, samples = dataset.pack(row, packing) if packing else dataset, slow_rows(packing, row)
    chosen = data.draw(st.lists(st.integers(0, len(samples) - 1), min_size=1, max_size=4))
    dataset, samples = dataset.select(chosen), [samples[index] for index in chosen]
    padding, width, left = {}, row, False
    if isolation == "varlen":
        width = None
    elif packing is None or data.draw(st.booleans()):
        left = packing is None and style == "hf" and data.draw(st.booleans())
        padding = {"trim_padding": True, "pad_to_multiple_of": multiple}
        width = -(-max(len(tokens) for tokens, _ in samples) // multiple) * multiple
        width = min(width, row) if packing else width
    with pytest.MonkeyPatch.context() as patch:
        if route == "portable":
            patch.setattr(kernel, "loops", portable)
        dataset = dataset.with_transform(dict) if route == "dicts" else dataset
        batch = Loader(dataset, 4, padding_side="left" if left else None, **padding).peek()
    listed = {key: np.asarray(values).tolist() for key, values in batch.items()}
    assert listed == slow_batch(samples, width, style, isolation, left)


def test_gpt2_has_the_same_loss_under_padding_on_either_side(store, model):
    docs = HDF5Dataset(store)
    right, left = (RestartableDataLoader(docs, 8, padding_side=s).peek() for s in ("right", "left"))
    torch.testing.assert_close(model(**left).loss, model(**right).loss)


@pytest.mark.parametrize("width", [None, 8])
def test_padded_prompts_generate_what_each_does_alone(tmp_path, model, width):
    records = [{"prompt": text} for text in ("ab", "cdefg")]
    prompts = HDF5Dataset(store_of(tmp_path / "prompts", records, task="prompt", seq_len=None))

    def replies(dataset, size):
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": PAD}
        batches = RestartableDataLoader(dataset, size)
        return [row for b in batches for row in model.generate(**b, **options)[:, -4:].tolist()]

    assert replies(prompts.pack(width) if width else prompts, 2) == replies(prompts, 1)


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 8}, {}])
def test_a_transforms_key_is_not_padded_for_being_as_long_as_a_document(store, options):
    def more(sample):
        return sample | {"fixed": np.ones(3), "weights": np.ones(len(sample["input_ids"]))}

    docs = Dataset(store, varlen=not options).with_transform(more)
    for batch in Loader(docs.select([0, 0, 1, 1, 0, 2]), 2, **options):
        assert (batch["fixed"].shape, batch["weights"].shape) == ((2, 3), batch["input_ids"].shape)


@pytest.mark.parametrize("names", [("idle", "active"), ("active", "idle")])
@pytest.mark.parametrize(
    "idle", [{"isolate_documents": False}, {"varlen": True}, {"style": "shifted"}]
)
@pytest.mark.filterwarnings("ignore")
def test_a_source_without_weight_decides_nothing(store, names, idle):
    for active in (Dataset(store).pack(9, "best-fit"), Dataset(store).pack(9)):
        sources = {"idle": Dataset(store, **idle).pack(9, "best-fit"), "active": active}
        mixture = Mixture({name: sources[name] for name in names}, {"idle": 0, "active": 1})
        np.testing.assert_equal(Loader(mixture, 3).peek(), Loader(active, 3).peek())


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
@pytest.mark.filterwarnings("ignore")
def test_with_its_last_targets_a_packing_scores_each_token_once(tmp_path, packing):
    docs = Dataset(
        documents_of(tmp_path, IDS), "shifted", keep_last_target=True, isolate_documents=True
    )
    labels = Loader(docs.pack(4, packing), 99).peek()["shift_labels"]
    assert sorted(labels[labels != IGNORE]) == [token for ids in IDS for token in ids[1:]]


def test_stored_rows_that_cannot_find_their_last_targets_are_refused(tmp_path):
    rows = store_of(tmp_path / "rows", ["a" * 40, "b"], packing="best-fit")
    with pytest.raises(h5store.UsageError, match="where a split document goes on"):
        Dataset(rows, "shifted", keep_last_target=True)


def test_absurd_sizes_are_refused_by_value_or_do_no_harm(store):
    docs = HDF5Dataset(store)
    with pytest.raises(h5store.UsageError, match=r"pad_to_multiple_of .* not 2,147,483,648"):
        RestartableDataLoader(docs, 2, pad_to_multiple_of=2**31)
    with pytest.raises(h5store.UsageError, match="not 10,000,000,000"):
        RestartableDataLoader(docs, 10**10, num_samples=10**11)
    for options in ({}, {"num_workers": 1}, {"group_by_length": True}, {"permute_batch": True}):
        [batch] = RestartableDataLoader(docs, 10**10, **options)
        assert len(batch["input_ids"]) == len(IDS)
