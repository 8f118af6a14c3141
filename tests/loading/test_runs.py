"""A whole run from one file: its stages, its one state, and what `plan` says of it."""

import copy
import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from made import documents_of, jsonl, store_of

import h5store
from h5store import StateError, StoreError, UsageError
from h5store.numpy import Dataset, Loader
from h5store.order.selection import Share

pytestmark = pytest.mark.filterwarnings("ignore:.*of the rows is padding")

SOURCE = {"with_index": True}
RUN = {
    "seed": 1,
    "sources": {"web": {"path": "web"} | SOURCE, "code": {"path": "code"} | SOURCE},
    "held_out": 0.05,
    "max_epochs": 1,
    "stages": [
        {"tokens": 1280, "seq_len": 32, "global_batch_size": 4, "weights": {"web": 7, "code": 3}},
        {"steps": 12, "global_batch_size": 12},
        {"steps": 9, "seq_len": 64, "global_batch_size": 6, "packing": "best-fit"}
        | {"weights": {"web": 0.4, "code": 0.6}},
    ],
}
BORDERS = [10, 22, 31]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, count in [("web", 600), ("code", 300), ("math", 200)]:
        records = [
            {"text": f"{name} {n} " + "x" * (n * n % 31), "score": n % 5} for n in range(count)
        ]
        store_of(folder / name, records, seq_len=None, keep_columns=["score"])
    return folder


@pytest.fixture
def here(folder, monkeypatch):
    monkeypatch.chdir(folder)


def edited(change):
    run = copy.deepcopy(RUN)
    change(run)
    return run


def samples(batch):
    return list(zip(batch["source_index"].tolist(), batch["input_ids"].tolist(), strict=True))


def rest_of(loader):
    return [samples(batch) for batch in loader]


def state_at(step, run=RUN):
    loader = Loader.from_config(run)
    for _ in itertools.islice(loader, step):
        pass
    return json.loads(json.dumps(loader.state_dict()))


def origins_by_width(loader):
    """The documents of each step of the run, by the length of its rows."""
    origins = {}
    for step in range(len(loader)):
        loader.seek(step)
        width = loader.peek()["input_ids"].shape[1]
        traced = loader.trace(step)
        origins.setdefault(width, []).extend(one for row in traced for one in row["origins"])
    return origins


@pytest.mark.usefixtures("here")
class TestStages:
    def test_they_are_one_epoch_with_their_own_shapes_and_weights(self):
        loader = Loader.from_config(RUN)
        assert len(loader) == 31
        batches = list(loader)
        shapes = [batch["input_ids"].shape for batch in batches]
        assert shapes == [(4, 32)] * 10 + [(12, 32)] * 12 + [(6, 64)] * 9
        assert ["cu_seq_lens_q" in batch for batch in batches] == [False] * 22 + [True] * 9
        for stage, share in [(batches[:22], 0.3), (batches[22:], 0.6)]:
            sources = np.concatenate([batch["source_index"] for batch in stage])
            assert sources.mean() == pytest.approx(share, abs=0.03)
        assert (loader.epoch, loader.step, list(loader)) == (1, 31, [])

    def test_no_document_comes_at_two_lengths_or_from_the_held_out_set(self):
        loader = Loader.from_config(RUN)
        short, long = origins_by_width(loader).values()
        assert not set(short) & set(long) and len(long) == len(set(long))
        held = {data.origin(n)[0] for data in loader.held_out.values() for n in range(len(data))}
        assert list(loader.held_out) == ["web", "code"] and 25 < len(held) < 70
        assert not held & {*short, *long}
        other_seed = Loader.from_config(RUN | {"seed": 2}).held_out["web"]
        assert other_seed.fingerprint == loader.held_out["web"].fingerprint
        val = Dataset("web").split({"train": 0.95, "val": 0.05}, by="content")["val"]
        assert len(val) == len(other_seed) and not len(val.difference(other_seed))

    def test_shares_follow_the_rows_that_a_stage_takes_and_not_their_length(self):
        """A row of `none` holds one document, so its stage needs fewer tokens than it has room."""
        run = {"sources": {"web": {"path": "web"}}, "max_epochs": 1}
        run["stages"] = [
            {"steps": 28, "seq_len": 256, "packing": "none", "global_batch_size": 10},
            {"steps": 21, "seq_len": 32, "packing": "concat"},
        ]
        assert 0.9 < Loader.from_config(run).progress(49)["web"]["passes"] <= 1

    @pytest.mark.parametrize("step", [0, *(edge + off for edge in BORDERS for off in (-1, 0)), 11])
    def test_a_run_resumes_at_any_border_on_other_ranks(self, step):
        unbroken, state = rest_of(Loader.from_config(RUN)), state_at(step)
        ranks = [Loader.from_config(RUN, rank=rank, world_size=2) for rank in range(2)]
        for loader in ranks:
            loader.load_state_dict(state)
        assert [one + other for one, other in zip(*map(rest_of, ranks), strict=True)] == unbroken[
            step:
        ]
        ranks = [Loader.from_config(RUN, rank=n, world_size=5, num_workers=2) for n in range(5)]
        for loader in ranks:
            loader.load_state_dict(state)
        updates = zip(*(loader.updates(micro_batch_tokens=64) for loader in ranks), strict=True)
        given = [[s for one in step for batch in one for s in samples(batch)] for step in updates]
        real = [sorted(sample for sample in step if sample[0] >= 0) for step in given]
        assert real == list(map(sorted, unbroken[step:]))

    def test_ranks_that_do_not_divide_a_later_stage_are_refused_before_the_first_batch(self):
        with pytest.raises(UsageError, match="global_batch_size is 6, which 4 ranks"):
            next(iter(Loader.from_config(RUN, rank=0, world_size=4)))

    def test_seek_skip_trace_progress_and_seen_go_across_stages(self):
        unbroken, loader = rest_of(Loader.from_config(RUN)), Loader.from_config(RUN)
        loader.skip(9, 23)
        loader.seek(7)
        assert rest_of(loader) == unbroken[7:9] + unbroken[23:]
        with pytest.raises(UsageError, match="has 31 steps"):
            loader.trace(31)
        traced = loader.trace(25)
        assert [["web", "code"].index(row["source"]) for row in traced] == [
            source for source, _ in unbroken[25]
        ]
        counts = Counter(source for step in unbroken for source, _ in step)
        assert {name: one["samples"] for name, one in loader.progress().items()} == {
            "web": counts[0],
            "code": counts[1],
        }
        steps = [*range(9), *range(23, 31)]
        met = {one for step in steps for row in loader.trace(step) for one in row["origins"]}
        assert len(loader.seen()) == len(met)

    def test_epochs_of_documents_give_each_so_often_and_end_in_short_batches(self):
        run = {"sources": {name: {"path": name} | SOURCE for name in ("code", "math")}}
        run["stages"] = [{"epochs": 2, "global_batch_size": 64}, {"epochs": 1}]
        batches = list(Loader.from_config(run | {"max_epochs": 3}))
        assert [len(batch["index"]) for batch in batches] == ([64] * 7 + [52]) * 3
        given = [(*pair,) for b in batches for pair in zip(b["source_index"], b["index"])]  # noqa: B905
        assert len(set(given[:500])) == 500 and set(Counter(given).values()) == {3}

    def test_a_sources_views_and_arguments_apply(self, folder):
        jsonl(folder / "test.jsonl", ["web 30 " + "x" * (900 % 31)])
        source = {"path": ["web", "web"], "where": "score != 1", "unique": True, "varlen": True}
        source |= {"difference": "math", "decontaminate": "test.jsonl", "columns": ["score"]}
        run = {"sources": {"web": source}, "stages": [{"epochs": 1, "global_batch_size": 1000}]}
        documents = Dataset("web").where("score != 1").decontaminate(["test.jsonl"])
        [batch] = Loader.from_config(run)
        assert len(batch["score"]) == len(documents) < 480 and 1 not in batch["score"]
        assert batch["input_ids"].shape == (1, documents.lengths.sum())

    def test_a_store_of_rows_keeps_its_length(self, folder):
        store_of(folder / "rows", ["some text"] * 50, seq_len=16)
        stage = {"steps": 2, "global_batch_size": 3, "seq_len": 16}
        run = {"sources": {"rows": {"path": "rows"}, "web": {"path": "web"}}, "stages": [stage]}
        assert [batch["input_ids"].shape for batch in Loader.from_config(run)] == [(3, 16)] * 2

    def test_the_dataset_travels_to_spawned_workers(self):
        loader = Loader.from_config(RUN)
        again = Loader(pickle.loads(pickle.dumps(loader.dataset)))
        assert rest_of(again) == rest_of(loader)
        with pytest.raises(UsageError, match="belong in the run's file"):
            Loader(loader.dataset, shuffle=True, seed=2)


def web_run(stages):
    stages = [{"steps": n, "seq_len": length, "global_batch_size": 4} for n, length in stages]
    return {"sources": {"web": {"path": "web"}}, "max_epochs": 1, "stages": stages}


AHEAD = {
    "longer": lambda run: run["stages"][2].update(steps=14),
    "shorter now": lambda run: run["stages"][1].update(steps=6),
    "weights": lambda run: run["stages"][2].update(weights={"web": 1}),
    "batch": lambda run: run["stages"][2].update(global_batch_size=2),
    "length": lambda run: run["stages"][2].update(seq_len=48),
    "new length": lambda run: run["stages"].append({"steps": 3, "seq_len": 80}),
    "new source": lambda run: (
        run["sources"].update(math={"path": "math"} | SOURCE),
        run["stages"][2].update(weights={"web": 1, "math": 1}),
    ),
    "said outright": lambda run: run["stages"][0].update(packing="concat", tokens="1.28k"),
}
BEHIND = {
    "seed was 1, and is now 2": lambda run: run.update(seed=2),
    "step 10 had 12 samples, and now has 8": lambda run: run["stages"][1].update(
        global_batch_size=8
    ),
    "the weights so far were": lambda run: run["stages"][0].update(weights={"web": 1, "code": 1}),
    r"now has .*where\('score > 0'\)": lambda run: run["sources"]["web"].update(where="score > 0"),
    "web@32.*web@40": lambda run: run["stages"][0].update(seq_len=40, tokens=1600),
    "has made 15 steps, and now has 10": lambda run: run.update(stages=run["stages"][:1]),
    "had .* samples .* and now has": lambda run: run.update(held_out=0),
}


@pytest.mark.usefixtures("here")
class TestEdits:
    @pytest.mark.parametrize("change", AHEAD.values(), ids=AHEAD)
    def test_a_change_ahead_of_the_cursor_keeps_the_past_and_repeats_nothing(self, change):
        unbroken, run = rest_of(Loader.from_config(RUN)), edited(change)
        loader = Loader.from_config(run)
        loader.load_state_dict(state_at(15))
        later = []
        for batch in loader:  # and is interrupted again at every step
            later.append(samples(batch))
            if loader.step in (16, 25, 32):
                again = Loader.from_config(run)
                again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
                assert again.state_dict() == loader.state_dict()
                assert samples(again.peek()) == samples(loader.peek())
        assert later[0] == unbroken[15] and len(later) == len(loader) - 15
        loader.seek(0)
        assert rest_of(loader) == unbroken[:15] + later
        for one, other in itertools.combinations(origins_by_width(loader).values(), 2):
            assert not set(one) & set(other)

    @pytest.mark.parametrize(("message", "change"), BEHIND.items(), ids=range(len(BEHIND)))
    def test_a_change_of_the_past_is_refused_with_the_difference(self, message, change):
        loader = Loader.from_config(edited(change) | {"max_epochs": None})
        before = loader.state_dict()
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state_at(15))
        assert loader.state_dict() == before

    @pytest.mark.parametrize(
        "edits",
        [
            {11: [(14, 32), (5, 64)], 13: [(28, 32), (5, 64)]},
            {11: [(14, 32), (5, 64)], 17: [(14, 32), (5, 64), (20, 32)]},
            {3: [(14, 32), (5, 64)], 5: [(14, 32), (3, 48), (5, 64)]}
            | {18: [(14, 32), (3, 48), (15, 64)]},
        ],
    )
    def test_no_later_edit_reaches_the_documents_that_an_earlier_one_gave_away(self, edits):
        loader = Loader.from_config(web_run([(14, 32)]))
        for step, stages in edits.items():
            loader.seek(step)
            state, loader = loader.state_dict(), Loader.from_config(web_run(stages))
            loader.load_state_dict(state)
        again = Loader.from_config(web_run(stages))
        again.load_state_dict(loader.state_dict())
        assert again.state_dict() == loader.state_dict()
        for one, other in itertools.combinations(origins_by_width(loader).values(), 2):
            assert not set(one) & set(other)

    def test_a_new_length_does_not_go_round_the_last_few_documents(self):
        state = state_at(5, web_run([(95, 32)]))
        loader = Loader.from_config(web_run([(95, 32), (60, None)]) | {"max_epochs": None})
        loader.load_state_dict(state)
        assert loader.progress(95)["web"]["passes"] > 0.9
        origins = [row["origins"][0] for step in range(95, 155) for row in loader.trace(step)]
        assert len(set(origins)) == 240

    def test_a_loop_over_epochs_leaves_the_cursor_at_the_end_of_the_run(self):
        loader, longer = (Loader.from_config(web_run([(steps, 32)])) for steps in (3, 20))
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert len(list(loader)) == (0 if epoch else 3)
        longer.load_state_dict(loader.state_dict())
        assert len(list(longer)) == 17

    def test_a_new_source_with_the_documents_of_an_old_one_is_refused(self):
        run = web_run([(9, 32), (9, 32)])
        state, second = state_at(5, run), {"path": ["web", "math"]}
        run["sources"]["v2"] = second
        run["stages"][0]["weights"], run["stages"][1]["weights"] = {"web": 1}, {"v2": 1}
        with pytest.raises(StateError, match=r"'v2' is new, .* with 'web'.*allow_repeats: true"):
            Loader.from_config(run).load_state_dict(state)
        Loader.from_config(run | {"allow_repeats": True}).load_state_dict(state)
        second["difference"] = "web"
        Loader.from_config(run).load_state_dict(state)

    def test_a_finished_run_goes_on_with_more_epochs(self):
        run = {"sources": {"math": {"path": "math"} | SOURCE}}
        short, long = (run | {"stages": [{"epochs": n, "global_batch_size": 64}]} for n in (1, 2))
        loader = Loader.from_config(long)
        loader.load_state_dict(state_at(4, short))
        assert rest_of(loader) == rest_of(Loader.from_config(long))[4:] != []

    def test_documents_can_be_taken_out_on_a_resume_and_never_come_back(self):
        whole = Loader.from_config(RUN)
        origin = next(row for row in whole.trace(25) if row["source"] == "web")["origins"][0]
        run = edited(lambda run: run["sources"]["web"].update(without=[list(origin)]))
        run["stages"][2]["steps"] = 10
        by_file = Loader.from_config(run)
        by_code = Loader(whole.dataset.without([origin]), shuffle=True, seed=1)
        unbroken = rest_of(whole)
        for loader in by_file, by_code:
            loader.load_state_dict(state_at(15))
            changed = [a != b for a, b in zip(rest_of(loader), unbroken[15:], strict=False)]
            assert changed == [step == 25 for step in range(15, 31)]
        with pytest.raises(StateError, match="without"):
            whole.load_state_dict(by_code.state_dict())
        run["sources"]["web"]["without"].append([origin[0], origin[1] + 1])
        Loader.from_config(run).load_state_dict(by_file.state_dict())
        del run["sources"]["web"]["without"][0]
        with pytest.raises(StateError, match="'web' has changed, and it holds 1 of the documents"):
            Loader.from_config(run).load_state_dict(by_file.state_dict())


def file_of(folder, text=None, run=RUN):
    path = folder / "run.yaml"
    path.write_text(text or yaml.safe_dump(run, sort_keys=False))
    return path


FILE = """\
sources:
  web: {path: web}
  code:
    path: code
stages:
  - {tokens: 1000, seq_len: 32, global_batch_size: 4}
  - steps: 5
    weights: {web: 1, code: 1}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stesp", r"line 7: unknown key stages.1.stesp \(did you mean steps"),
        ("path: code", "path: cod", r"line 4: sources.code.path: There is no store at .*cod"),
        ("code: 1", "cod: 1", r"line 8: stages.1.weights.cod: .* \(did you mean code"),
        ("stages:", "max_epochs: 0.1\nstages:", r"line 8: stages.1: .* over 'code'.* max_epochs"),
        ("stages:", "max_epochs: {wbe: 1}\nstages:", r"line 5: max_epochs.wbe: "),
        ("1000", "1 billion", r"line 6: stages.0.tokens='1 billion': give a number"),
        ("1000", "1.5", r"line 6: stages.0.tokens"),
        ("steps: 5", "steps: yes", r"line 7: stages.1.steps"),
        ("steps: 5", "steps: 5\n    epochs: 1", r"line 7: .* only one of tokens, steps and"),
        ("steps: 5", "steps: 5\n    steps: 6", r"line 8: steps is repeated"),
        (", global_batch_size: 4", "", r"line 6: stages.0: Give its global_batch_size"),
        ("tokens: 1000, ", "", r"line 6: stages.0: Say how long"),
        ("seq_len: 32", "packing: none", r"line 6: stages.0: Give its seq_len"),
        ("seq_len: 32", "seq_len: 8K", r"line 6: stages.0.seq_len"),
        ("web: 1, code: 1", "web: 0", r"line 7: stages.1: Some source needs"),
        ("path: code", "path: code\n    where: scor > 1", r"line 5: sources.code.where: .*'scor'"),
        ("path: code", "path: code\n    varlen: true", r"line 7: stages.0: .* cannot be mixed"),
        ("  code:", "\tcode:", "such as a tab, at line 3"),
        ("{path: web}", "!!python/object/apply:os.getcwd []", "not plain YAML"),
    ],
)
def test_a_mistake_is_refused_with_its_place_in_the_file(folder, old, new, message):
    with pytest.raises((UsageError, StoreError), match=f"run.yaml.*{message}"):
        Loader.from_config(file_of(folder, FILE.replace(old, new)))


@pytest.mark.parametrize("tokens", ["1B", "1e9", "1_000_000_000", "1.0e+9", "1000M", "0.001T"])
def test_a_count_may_be_written_in_any_usual_way(folder, tokens):
    text = FILE.replace("1000", tokens).replace("stages:", "held_out: 1e-2\nstages:")
    assert len(Loader.from_config(file_of(folder, text))) == 10**9 // 128 + 5


@pytest.mark.parametrize("name", ["2024", "2024_10", "1.10", "no", "2024-10-01"])
def test_names_and_paths_stay_as_they_are_typed(folder, tmp_path, name):
    (tmp_path / name).symlink_to(folder / "web")
    (tmp_path / "code").symlink_to(folder / "code")
    text = FILE.replace("web", name).replace("steps: 5", "steps:\t5\t# after tabs")
    assert Loader.from_config(file_of(tmp_path, text)).progress().keys() == {name, "code"}


def test_a_source_with_too_few_documents_for_its_lengths_is_named(tmp_path):
    store_of(tmp_path / "book", ["one long text " * 50], seq_len=None)
    run = web_run([(1, 16), (1, 32)]) | {"sources": {"web": {"path": tmp_path / "book"}}}
    with pytest.raises(UsageError, match="other lengths leave it no document of 'web'"):
        Loader.from_config(run)


@pytest.mark.parametrize("option", ["seed", "shuffle", "batch_size", "num_samples", "drop_last"])
def test_what_decides_the_order_is_no_argument(folder, option):
    with pytest.raises(UsageError, match=f"{option}.*file|file.*{option}"):
        Loader.from_config(file_of(folder), **{option: 1})


@pytest.mark.filterwarnings("ignore:.*loses")
def test_plan_says_what_a_pass_counts(folder, run):
    def more_stages(run):
        run["stages"].append({"steps": 4, "seq_len": 24, "packing": "none", "overlong": "truncate"})
        run["stages"].append({"tokens": 400, "seq_len": None})
        run["max_epochs"] = None
        for source in run["sources"].values():
            source["isolate_documents"] = False

    path = file_of(folder, run=edited(more_stages))
    status, output, _ = run("plan", path, "--json")
    plan, loader = json.loads(output), Loader.from_config(path)
    batches = list(loader)
    assert (status, plan["exact"], plan["steps"]) == (0, True, len(batches))
    for stage in plan["stages"]:
        own = batches[stage["first_step"] : stage["first_step"] + stage["steps"]]
        for number, name in enumerate(["web", "code"]):
            masks = [row for b in own for row in b["attention_mask"][b["source_index"] == number]]
            counted = {"samples": len(masks), "tokens": sum(map(sum, masks))}
            counted["padding"] = sum((row == 0).sum() for row in masks) * bool(stage["seq_len"])
            assert {key: stage["sources"][name][key] for key in counted} == counted
    assert plan["tokens"] == sum(batch["attention_mask"].sum() for batch in batches)
    for name, source in plan["sources"].items():
        assert source["passes"] == pytest.approx(loader.progress()[name]["passes"])
        assert source["held_out_documents"] == len(loader.held_out[name])
        assert source["cut_tokens"] >= source["truncated_documents"] > 0
    table = run("plan", path)[1]
    assert (
        f"{plan['tokens']:,} tokens" in table and f"{plan['sources']['web']['tokens']:,}" in table
    )


def test_plan_counts_a_long_run_by_the_mean(folder, run):
    plan = json.loads(run("plan", file_of(folder, FILE.replace("1000", "10T")), "--json")[1])
    assert not plan["exact"] and plan["tokens"] == pytest.approx(1e13, rel=0.01)


def test_trace_works_from_the_file_or_the_stores_and_a_state(folder, run, tmp_path):
    path, state = file_of(folder), tmp_path / "state.json"
    loader = Loader.from_config(path)
    state.write_text(json.dumps(loader.state_dict()))
    expected = json.loads(json.dumps(loader.trace(25)))
    for arguments in [(state, path), (path, state)]:
        traced = run("trace", *arguments, "--step", 25, "--world-size", 1, "--json")[1]
        assert json.loads(traced) == expected
    from_stores = h5store.trace(state, [folder / "web", folder / "code"], 25)
    assert [row["text"] for row in from_stores] == [row["text"] for row in expected]


@given(st.integers(1, 9000), st.integers(0, 9), st.lists(st.floats(0, 1), max_size=4))
def test_shares_part_the_indices_in_their_proportions(total, seed, cuts):
    bounds = list(itertools.pairwise([0.0, *sorted(cuts), 1.0]))
    shares = [Share(total, seed, low, high) for low, high in bounds]
    picked = [share(np.arange(share.size)) for share in shares if share.size]
    assert sorted(np.concatenate(picked).tolist()) == list(range(total))
    for share, (low, high) in zip(shares, bounds, strict=True):
        assert share.ascending and abs(share.size - (high - low) * total) <= 8


@pytest.mark.parametrize("options", [{}, {"style": "shifted", "keep_last_target": True}])
@pytest.mark.parametrize("isolate", [False, True])
def test_runs_of_documents_are_packed_as_their_list_would_be(tmp_path, options, isolate):
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 256, rng.integers(0, 30)) for _ in range(300)]
    documents = Dataset(
        documents_of(tmp_path / "s", ids, shard_tokens=500), isolate_documents=isolate, **options
    )
    for ranges in ("0.1-0.11,0.3-0.6,0.61-1", "0.2-0.5"):
        view = documents.subset(ranges)
        listed = documents.select(view.pipeline.view.rows(np.arange(len(view))).tolist())
        ours, planned = view.pack(40), listed.pack(40)
        assert ours.store.shards.edges.tolist() == planned.store.shards.edges.tolist()
        assert ours.store.tokens == planned.store.tokens
        for row in range(len(planned)):
            np.testing.assert_equal(dict(ours[row]), dict(planned[row]))
            assert ours.origin(row) == planned.origin(row)


def test_a_benchmark_that_is_missing_is_no_item(here):
    run = edited(lambda run: run["sources"]["web"].update(decontaminate="hellaswag"))
    with pytest.raises(UsageError, match=r"web\.decontaminate: hellaswag: no such file"):
        Loader.from_config(run)
