"""Each function of the compiled kernel gives what the portable one does.

The portable reads leave their work to the caller, so those are compared through a store.
"""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made import document_schema, documents_of, numbers
from token_samples import megatron

import h5store
from h5store import kernel
from h5store.core.runs import Runs
from h5store.core.samples import Fields, Tokens
from h5store.core.schema import LAYOUTS, Schema
from h5store.format.blocks import to_records
from h5store.kernel import portable
from h5store.kernel.arguments import RowForm

compiled = pytest.importorskip("h5store.kernel.compiled")

seeds = st.integers(0, 1 << 16).map(np.random.default_rng)
id_types = st.sampled_from(["uint16", "uint32"])
widths = st.sampled_from([1, 2, 7, 8, 9, 33, 64, 65, 200, 513])


def assert_equal(results, expected):
    for values, others in zip(results, expected, strict=True):
        assert type(values) is type(others)
        np.testing.assert_array_equal(values, others, strict=True)


def streaks(random, size, values):
    """Return values below a bound, in runs that are long enough for the kernel's wide steps."""
    longest = random.choice([1, 5, 150])
    return random.integers(0, values, size).repeat(random.integers(1, longest + 1, size))[:size]


def random_runs(random, total, count):
    lengths = random.integers(0, min(total, random.choice([3, 70, 1500])) + 1, count)
    return Runs(random.integers(0, total - lengths + 1), lengths)


@settings(max_examples=400)
@given(
    seeds,
    id_types,
    widths,
    st.integers(0, 5),
    st.sampled_from(["right", "left", "none"]),
    st.booleans(),
    st.booleans(),
)
def test_build_batch(random, id_type, width, count, padding, shifted, isolated):
    shifted = shifted and padding != "left"  # which has no mask to hide the padding
    form = RowForm(width, 5, padding != "none", padding == "left", shifted, isolated)
    lengths = random.choice([0, 1, width, width + shifted, random.integers(0, width + 1)], count)
    size = lengths.sum()
    flags = streaks(random, size, 2) | 2 * (random.random(size) < random.choice([0, 0.02, 0.5]))
    ids = random.integers(0, np.iinfo(id_type).max + 1, size).astype(id_type)
    tokens = Tokens(ids, (flags | 4 * streaks(random, size, 2)).astype(np.uint8), lengths)
    assert_equal(compiled.build_batch(tokens, form), portable.build_batch(tokens, form))


@settings(max_examples=200)
@given(seeds, id_types, widths, st.sampled_from(["text", "preference", "seq2seq"]), st.booleans())
def test_unpack(random, id_type, width, name, token_types):
    layout = LAYOUTS[name]
    fields = layout.fields(id_type, [width] * len(layout.sequences), token_types and name == "text")
    dtype, sequences = Schema(layout=name, fields=fields).dtype, {}
    for prefix in layout.prefixes:
        ids, flags = random.integers(0, 1 << 16, 4 * width), streaks(random, 4 * width, 8)
        sequences[prefix] = Tokens(ids, flags.astype(np.uint8), np.full(4, width))
    blocks, runs = (
        to_records(dtype, 4, sequences),
        random_runs(random, 4 * width, random.integers(6)),
    )
    for prefix in layout.prefixes:
        assert_equal(compiled.unpack(blocks, prefix, runs), portable.unpack(blocks, prefix, runs))


@given(seeds, st.sampled_from([1, 2, 9, 63, 64, 300, 4095, 4096, 70_000, 1 << 26]))
def test_best_fit(random, width):
    lengths = random.integers(1, width + 1, random.integers(1, 200))
    arguments = lengths, np.argsort(-lengths, kind="stable"), width
    assert_equal(compiled.best_fit(*arguments), portable.best_fit(*arguments))


class Watched:
    """The compiled kernel, which notes the functions that did their work and that gave up."""

    def __init__(self):
        self.done, self.left = set(), set()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(compiled, name)(*arguments)
            (self.left if result is None else self.done).add(name)
            return result

        return call


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Stores whose files are open, by the functions that read them."""
    folder, random = tmp_path_factory.mktemp("kernel"), np.random.default_rng(0)
    lengths = random.permutation([*random.integers(0, 40, 60), *random.integers(400, 1400, 6)])
    ids = [random.integers(0, 1 << 16, length) for length in lengths]
    content = {"masks": [streaks(random, length, 2) for length in lengths], "shard_tokens": 2500}
    pairs = document_schema("preference", "uint32")
    own = {"read_runs"}
    made = [
        (documents_of(folder / "text", ids, **content), own),
        (documents_of(folder / "pairs", ids, pairs, second=ids[::-1], **content), own),
        (h5store.open(megatron(folder / "narrow", [[one] for one in ids])), {"read_ids"}),
        (h5store.open(megatron(folder / "wide", [[one] for one in ids], "<i4")), {"read_ids"}),
        (numbers(folder / "numbers", 50, shard_rows=20), {"read_blocks"}),
    ]
    for store, _ in made:
        store.read(np.arange(len(store)), Fields())
    return made


@given(seeds, st.integers(0, 4))
def test_reads_once_the_files_are_open(stores, random, number):
    (store, functions), results = stores[number], []
    indices, runs = random.integers(0, len(store), 5), random_runs(random, store.tokens, 5)
    for loops in (portable, watched := Watched()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel, "loops", loops)
            samples = store.read(indices, Fields(columns=store.columns))
            results.append([*samples.sequences, *samples.columns.values()])
            if store.tokens:
                results[-1].append(store.read_runs(runs))
    for result, expected in zip(*results, strict=True):
        assert_equal(result, expected)
    assert (watched.done, watched.left) == (functions, set())


def test_rows_that_left_the_page_cache_are_waited_for(tmp_path, monkeypatch):
    store = numbers(tmp_path, 100_000)
    monkeypatch.setattr(kernel, "loops", watched := Watched())
    store[0]
    with open(tmp_path / store.manifest.shards[0].name, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    watched.left.clear()
    rows = np.random.default_rng(0).integers(0, len(store), 200)
    read = store.read(rows, Fields(columns=store.columns))
    assert read.columns["value"].values.tolist() == rows.tolist() and not watched.left
