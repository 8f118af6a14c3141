"""Programs and data of a release keep working. See release.py for what is recorded."""

import json
from functools import partial
from pathlib import Path

import pytest
import release
import release_documents
import torch

DATA = Path(__file__).parent / "data"
ROWS, DOCUMENTS = (json.loads((DATA / f"release-{n}.json").read_text()) for n in (1, 2))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REMOVED = {"checksums"}  # turning them off saved no time, and hid damage
NEW_DEFAULTS = {"padding_side": "None"}  # the right, as it was, but the left for prompts


def breaks(was, now):
    """Say how a call that fitted the old parameters could fail, or mean something else."""
    problems = []
    old_order, new_order = ([p[0] for p in some if p[1] in BY_POSITION] for some in (was, now))
    if new_order[: len(old_order)] != old_order:
        problems.append(f"takes {new_order} by position, not {old_order}")
    defaults = {name: default for name, _, default in now}
    for name, kind, default in was:
        if kind.startswith("VAR_"):
            if kind not in (p[1] for p in now):
                problems.append(f"lost *{name}")
        elif name in REMOVED:
            continue
        elif name not in defaults:
            problems.append(f"lost {name}")
        elif default is not None and defaults[name] != NEW_DEFAULTS.get(name, default):
            problems.append(f"{name} defaults to {defaults[name]}, not {default}")
    known = {name for name, _, _ in was}
    for name, kind, default in now:
        if name not in known and default is None and not kind.startswith("VAR_"):
            problems.append(f"requires {name}")
    return problems


each_release = pytest.mark.parametrize("record", [ROWS, DOCUMENTS], ids=["0.1.0", "0.2.0"])
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def flags():
    return release.flags()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return release_documents.stores(tmp_path_factory.mktemp("release"))


@each_release
def test_every_released_call_still_fits(record):
    now = release.signatures()
    assert sorted(record["signatures"].keys() - now.keys()) == []
    problems = {name: breaks(was, now[name]) for name, was in record["signatures"].items() if was}
    assert {name: some for name, some in problems.items() if some} == {}


@each_release
def test_every_released_flag_is_still_there(record, flags):
    was = record["flags"]
    assert [(name, flag) for name in was for flag in {*was[name]} - {*flags[name]}] == []


def rows_as_released(case, recorded, batch):
    """Undo the changelog's steps: packed rows had no boundaries. Token types came last."""
    keys = (recorded if isinstance(recorded, str) else recorded[-1]).partition(":")[0].split()
    added = () if "varlen" in case else ("cu_seq_lens_", "max_length_")
    kept = {name: value for name, value in batch.items() if not name.startswith(added)}
    return {name: kept[name] for name in keys} if "token_type_ids" in keys else kept


def documents_as_released(case, batch):
    """Undo the changelog's steps: left padding had no positions, and prompts had right padding."""
    if ", left" in case and any(name.endswith("attention_mask") for name in batch):
        return {name: value for name, value in batch.items() if not name.endswith("position_ids")}
    if not case.startswith("prompt") or "attention_mask" not in batch:
        return batch
    mask = batch["attention_mask"]
    order = torch.argsort(1 - mask, dim=-1, stable=True)
    moved = {name: batch[name].gather(-1, order) for name in ("input_ids", "attention_mask")}
    if "top" in batch:
        moved["top"] = batch["top"].gather(mask.ndim - 1, order[..., None].expand_as(batch["top"]))
    return batch | moved


def test_rows_give_the_fingerprints_batches_and_states_of_the_release(tmp_path):
    now = release.behaviour(tmp_path)
    for name, was in ROWS["behaviour"].items():
        assert release.recorded(now[name], partial(rows_as_released, name, was)) == was, name


def test_documents_give_the_fingerprints_and_batches_of_the_release(made):
    now, was = release_documents.behaviour(made), DOCUMENTS["behaviour"]
    for name in was:
        change = partial(documents_as_released, name)
        assert release_documents.recorded(now[name], change) == was[name], name


def test_released_states_resume_to_the_same_batches(made):
    for name, loader in release_documents.runs(made).items():
        state, batches = DOCUMENTS["states"][name]
        loader.load_state_dict(state)
        assert release_documents.recorded([*loader, *loader]) == batches, name
