"""The contract of `Source`, on every file format and every wrapper, against plain lists."""

import json
import pickle
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytest
import slow_packing
from made import column_of, document_schema, documents_of, in_memory
from token_samples import megatron
from zoo import folder_of, shard

import h5store
from h5store.core.runs import Runs
from h5store.core.samples import ORIGINS, START, TARGET, Fields
from h5store.core.schema import ColumnInfo
from h5store.format.manifest import InputFile
from h5store.modelzoo import import_store
from h5store.order.selection import Listed
from h5store.shards.writer import new_store
from h5store.storage.folder import Folder
from h5store.views.columns import AddedColumn, with_columns
from h5store.views.packed import pack
from h5store.views.recipes import rebuild
from h5store.views.view import View
from h5store.views.without import without

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("loops")]

LENGTHS = [3, 8, 0, 600, 1, 13, 5, 27, 2, 9, 1, 16, 4]  # a block holds 512 tokens
WIDTH, PAD, UNWANTED = 9, 256, (2, 6, 13)
SCORE = ColumnInfo(name="score", kind="number", dtype="float64")


class Token(NamedTuple):
    id: int
    flags: int
    line: int
    score: float | None


class Case(NamedTuple):
    source: object
    samples: list[list[Token]]
    following: list[list[Token]]  # the token, if any, that `next_token` adds to each sample


def made_up(seed, masked=True, scored=True):
    random, documents = np.random.default_rng(seed), []
    for line, length in enumerate(LENGTHS, 1):
        score = line / 2 if scored and line % 4 else None
        ids = random.integers(0, 256, length).tolist()
        flags = [TARGET * (not masked or random.random() < 0.7) for _ in ids]
        flags[:1] = [flag | START for flag in flags[:1]]
        documents.append([Token(*pair, line, score) for pair in zip(ids, flags, strict=True)])
    return documents


def documents(folder, seed=0, dtype="uint16", scored=True, **options):
    samples = made_up(seed, scored=scored)
    ids, masks = ([[token[part] for token in tokens] for tokens in samples] for part in (0, 1))
    scores = {"score": [line / 2 if line % 4 else None for line in range(1, len(LENGTHS) + 1)]}
    content = {"masks": masks, "columns": scores if scored else None, "shard_tokens": 30}
    store = documents_of(folder, ids, document_schema(dtype=dtype), **content, **options)
    return Case(store, samples, [[]] * len(samples))


def megatrons(folder):
    samples = made_up(2, masked=False, scored=False)
    path = megatron(folder, [[[token.id for token in tokens]] for tokens in samples], "<i4")
    return Case(h5store.open(path, tokenizer="bytes"), samples, [[]] * len(samples))


def cut(tokens, width):
    rows = slow_packing.cut(tokens, width)
    return rows, [*(row[:1] for row in rows[1:]), []]


def rows(folder, packing="concat"):
    """Two tasks' rows. Each task's last row is short, as those of `prepare` are."""
    whole = made_up(3, scored=False)
    tasks = [slow_packing.cut([*chain(*half)], WIDTH) for half in (whole[:6], whole[6:])]
    schema = document_schema().with_widths([WIDTH]).model_copy(update={"packing": packing})
    inputs = [InputFile(path="made.jsonl", size=0, lines=len(LENGTHS), hash="")]
    with new_store(Folder(str(folder)), schema, False, shard_samples=30, inputs=inputs) as writer:
        for task in tasks:
            ids, masks = ([[token[part] for token in row] for row in task] for part in (0, 1))
            origins = {ORIGINS: [lines_of(row) for row in task]}
            writer.write(in_memory(ids, masks=masks, per_token=origins))
            writer.flush()
    samples = [*chain(*tasks)]
    goes_on = [packing == "concat" and len(row) == WIDTH for row in samples]
    following = [row[:goes] for row, goes in zip([*samples[1:], []], goes_on, strict=True)]
    return Case(h5store.open(folder), samples, following)


def model_zoo(folder, corpus=False, imported=False):
    """Model Zoo keeps a row's last target in its labels, so a sample has one token more."""
    ids = np.random.default_rng(4).integers(0, 256, 8 * WIDTH + 1).tolist()
    each = [ids[first : first + WIDTH + 1] for first in range(0, 8 * WIDTH, WIDTH)]
    mask = [1] * WIDTH if corpus else [0, 1, 0] + [1] * (WIDTH - 3)
    if corpus:
        for number, part in enumerate(np.array_split(ids, 3)):
            shard(folder / f"{number}.h5", data=part)
    else:
        folder_of(folder, [[row[:-1], mask, row[1:]] for row in each], shard_rows=3)
    store = h5store.open(folder, seq_len=WIDTH)
    if imported:
        store = import_store(store, folder / "imported")
    samples = [
        [Token(*pair, 0, None) for pair in zip(row, [0, *mask], strict=True)] for row in each
    ]
    return Case(store, samples, [[]] * len(samples))


def joined(*cases):
    sources, samples, following = zip(*cases, strict=True)
    return Case(h5store.open(sources), [*chain(*samples)], [*chain(*following)])


def packed(case, packing="concat", overlong="split", seed=None, picked=None):
    view, numbers = View(case.source), picked or range(len(case.samples))
    if picked:
        view = view.picked(Listed(picked, view.size))
    shard_of = case.source.shards.parts(np.arange(len(case.samples))).tolist()
    lengths = list(map(len, case.samples))
    plan = slow_packing.plan(numbers, lengths, shard_of, WIDTH, packing, overlong, seed)
    samples = [[case.samples[document][token] for document, token in row] for row in plan]
    following = [*(row[:1] for row in samples[1:]), []]
    if packing != "concat":  # each piece opens a document, and a split one goes on elsewhere
        samples = [[row[0]._replace(flags=row[0].flags | START), *row[1:]] for row in samples]
        for row, places in zip(samples, plan, strict=True):
            for column, (_, token) in enumerate(places):
                if token % WIDTH == 0:
                    row[column] = row[column]._replace(flags=row[column].flags | START)
        lasts = [row[-1] for row in plan]
        following = [
            case.samples[d][t + 1 : t + 2] if overlong == "split" else [] for d, t in lasts
        ]
    return Case(pack(view, WIDTH, packing, overlong, seed), samples, following)


def recut(case, width=5):
    return Case(h5store.open(case.source, seq_len=width), *cut([*chain(*case.samples)], width))


def blanked(case):
    def blank(token):
        return (
            token._replace(id=PAD, flags=token.flags & START) if token.line in UNWANTED else token
        )

    origins = [(file.path, line) for file in case.source.inputs for line in UNWANTED]
    [view] = without([View(case.source)], origins)
    assert (view.fingerprint, view.recipe) == (case.source.fingerprint, case.source.recipe)
    return Case(view.store, *([[*map(blank, tokens)] for tokens in part] for part in case[1:]))


def with_scores(case):
    """Add the column to every second document."""
    scored = np.arange(0, len(case.samples), 2)
    added = AddedColumn(SCORE, scored, column_of((scored / 4).tolist()))
    samples = [
        [token._replace(score=None if number % 2 else number / 4) for token in tokens]
        for number, tokens in enumerate(case.samples)
    ]
    return Case(with_columns(case.source, {"score": added}), samples, case.following)


DOCUMENTS = {
    "format 2": documents,
    "wide ids": lambda at: documents(at, dtype="uint32"),
    "compressed": lambda at: documents(at, compress=True),
    "Megatron": megatrons,
    "joined documents": lambda at: joined(
        documents(at / "a"), megatrons(at / "b"), documents(at / "c", 1, compress=True)
    ),
    "blanked documents": lambda at: blanked(documents(at)),
    "blanked Megatron": lambda at: blanked(megatrons(at)),
    "with columns": lambda at: with_scores(documents(at, scored=False)),
    "a join with columns": lambda at: with_scores(
        joined(documents(at / "a", scored=False), megatrons(at / "b"))
    ),
}
PACKED = {
    "packed": lambda at: packed(documents(at)),
    "packed with a seed": lambda at: packed(documents(at), seed=1),
    "packed from a pick": lambda at: packed(documents(at), picked=[7, 1, 2, 7, 5]),
    "packed and truncated": lambda at: packed(documents(at), overlong="truncate"),
    "packed best-fit": lambda at: packed(documents(at), "best-fit"),
    "packed alone": lambda at: packed(documents(at), "none", "truncate"),
    "packed Megatron": lambda at: packed(megatrons(at)),
    "packed join": lambda at: packed(DOCUMENTS["joined documents"](at)),
    "packed blanks": lambda at: packed(blanked(documents(at)), "best-fit"),
    "packed with columns": lambda at: packed(DOCUMENTS["with columns"](at), "best-fit"),
    "blanked after packing": lambda at: blanked(packed(documents(at))),
}
ROWS = {
    "format 1": rows,
    "format 1, best-fit": lambda at: rows(at, "best-fit"),
    "joined rows": lambda at: joined(rows(at / "a"), rows(at / "b", "best-fit"), rows(at / "c")),
    "rows and packed": lambda at: joined(rows(at / "a"), packed(documents(at / "b"))),
    "recut": lambda at: recut(rows(at)),
    "recut longer": lambda at: recut(rows(at), 20),
    "blanked rows": lambda at: blanked(rows(at)),
    "blanked after recutting": lambda at: blanked(recut(rows(at))),
}
MODEL_ZOO = {
    "Model Zoo": model_zoo,
    "Model Zoo's corpus": lambda at: model_zoo(at, corpus=True),
    "Model Zoo, imported": lambda at: model_zoo(at, imported=True),
}
CASES = DOCUMENTS | PACKED | ROWS | MODEL_ZOO


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture
def case(request, built, tmp_path_factory):
    """Each test gets a copy through pickle, as a worker does, so none of its files is open."""
    if request.param not in built:
        folder = tmp_path_factory.mktemp("source") / "store"
        folder.mkdir()
        built[request.param] = CASES[request.param](folder)
    source, samples, following = built[request.param]
    return Case(pickle.loads(pickle.dumps(source)), samples, following)


def on(names):
    return pytest.mark.parametrize("case", names, indirect=True)


def requests(size):
    """Yield all the indices in order, none, one, and some in any order with repeats."""
    random = np.random.default_rng(0)
    yield from (np.arange(size), np.arange(0), np.array([size - 1]))
    yield from (random.integers(0, size, count) for count in (2, 7, 40))


def lines_of(tokens):
    """Return the line of each document, or piece of one."""
    return [token.line for place, token in enumerate(tokens) if token.flags & START or not place]


def fields_of(tokens, width):
    padding = [0] * (width - len(tokens))
    return {
        "input_ids": [token.id for token in tokens] + [PAD] * len(padding),
        "loss_mask": [token.flags & TARGET for token in tokens] + padding,
        "doc_start": [(token.flags & START) // START for token in tokens] + padding,
        "length": len(tokens),
    }


def assert_holds(tokens, samples):
    assert tokens.lengths.tolist() == list(map(len, samples))
    assert tokens.ids.tolist() == [token.id for token in chain(*samples)]
    assert tokens.flags.tolist() == [token.flags for token in chain(*samples)]


@on(CASES)
def test_any_indices_give_their_samples_in_arrays_of_the_callers_own(case):
    source, samples, _ = case
    assert len(source) == source.shards.sizes.sum() == len(samples)
    for indices in requests(len(samples)):
        wanted = [samples[index] for index in indices]
        [tokens] = source.read(indices, Fields()).sequences
        assert_holds(tokens, wanted)
        tokens.ids[:], tokens.flags[:] = 0, 0
        assert source.lengths(indices).tolist() == list(map(len, wanted))
    assert source.read(np.arange(2), Fields(tokens=False)).sequences == ()
    assert source.tokens in (0, sum(map(len, samples))) or source.splits_documents
    source.verify()


@on(PACKED | ROWS)
def test_a_row_in_which_a_document_goes_on_gets_the_next_token(case):
    for indices in requests(len(case.samples)):
        [tokens] = case.source.read(indices, Fields(next_token=True)).sequences
        assert_holds(tokens, [case.samples[index] + case.following[index] for index in indices])


@on(DOCUMENTS | PACKED | ROWS)
def test_one_sample_has_its_fields_and_its_origins(case):
    source, samples, _ = case
    for index in [*range(len(samples))[:12], *range(-len(samples), 0)[-12:]]:
        tokens = samples[index]
        wanted = fields_of(tokens, source.width[0] if source.width else len(tokens))
        assert {name: source[index][name].tolist() for name in wanted} == wanted
        assert not tokens or [line for _, line in source.origin(index)] == lines_of(tokens)
    for index in (len(samples), -len(samples) - 1):
        with pytest.raises(IndexError, match="out of range"):
            source[index]


@on(DOCUMENTS | PACKED)
def test_a_column_follows_its_documents_and_is_null_where_a_store_lacks_it(case):
    source, samples, _ = case
    for indices in requests(len(samples)):
        column = source.read(indices, Fields(columns={"score": SCORE})).columns["score"]
        if source.width:  # a value for each token, and NaN for a null
            scores = [token.score for index in indices for token in samples[index]]
            np.testing.assert_array_equal(column.values, np.array(scores, float))
            continue
        for index, value, valid in zip(indices, column.values, column.valid, strict=True):
            assert {token.score for token in samples[index]} <= {value if valid else None}


@on([*DOCUMENTS, "format 1", "blanked rows"])
def test_runs_of_tokens_cross_samples_shards_and_stores(case):
    source, samples, _ = case
    stream, lengths = [*chain(*samples)], np.array(list(map(len, samples)))
    firsts, owners = lengths.cumsum() - lengths, np.arange(len(samples)).repeat(lengths)
    random = np.random.default_rng(0)
    assert source.token_shards.total == source.tokens == len(stream)
    for count, longest in [(0, 1), (1, 1), (5, len(stream) - 1), (60, 20), (300, 2)]:
        sizes = random.integers(0, longest + 1, count)
        runs = Runs(random.integers(0, len(stream) - sizes), sizes)
        wanted = [stream[start : start + size] for start, size in zip(*runs, strict=True)]
        assert_holds(source.read_runs(runs), wanted)
        assert source.samples_at(runs.starts).tolist() == owners[runs.starts].tolist()
        indices = random.integers(0, len(samples), count)
        assert np.array_equal(
            np.hstack(source.spans(indices)).T, [firsts[indices], lengths[indices]]
        )


@on([name for name in CASES if "blank" not in name])
def test_its_recipe_makes_it_again_from_the_stores_on_disk(case):
    stores = {store.fingerprint: store for store in case.source.leaves}
    if len(case.source.leaves) == 1:
        stores[case.source.fingerprint] = case.source
    again = rebuild(json.loads(json.dumps(case.source.recipe)), stores, len(case.samples))
    assert again.fingerprint == case.source.fingerprint
    [tokens] = again.store.read(again.rows(np.arange(again.size)), Fields()).sequences
    assert_holds(tokens, case.samples)
