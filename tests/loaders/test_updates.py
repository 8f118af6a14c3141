"""An update's gradient is that of its whole global batch, on any ranks and under any limit.

As a script, it runs all the gloo groups, in forks of one process.
"""

import contextlib
import copy
import itertools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from made import store_of
from PIL import Image
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, logsigmoid
from training import llama

from h5store import UsageError
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader

TEXTS = [f"text {number} " + "la" * (number * 7 % 23) for number in range(29)]
SIZE = 7  # so the last batch has one sample
LIMITS = {
    1: {"micro_batch_tokens": 130},
    2: {"micro_batch_size": 2},
    3: {"micro_batch_tokens": 64},
}
# The ranks of each start but the last, and its step. A staged run's borders are after 2 and 4.
KILLS = {"plain": [(2, 4)], "staged": [(2, 2), (3, 3), (1, 4), (2, 5), (1, 6)]}
CASES = ["documents", "varlen", "without", "mlm"]


def dataset_of(folder, case):
    if case == "mlm":
        return HDF5Dataset(folder / "bert", "mlm", mlm_probability=0.3)
    dataset = HDF5Dataset(folder / "text", varlen=case == "varlen")
    return dataset.without("tokens > 30") if case == "without" else dataset


def model_of(case):
    if case != "mlm":
        return llama(initializer_range=0.3)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    exact = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=40, num_hidden_layers=1, **sizes, **exact)
    return transformers.BertForMaskedLM(config)


def loader_of(folder, case, **options):
    dataset = dataset_of(folder, case)
    return RestartableDataLoader(dataset, global_batch_size=SIZE, shuffle=True, **options)


def backward(model, update, case):
    for batch in update:
        if case == "mlm":  # BERT takes its own mean
            logits = model(batch["input_ids"], batch["attention_mask"]).logits.transpose(1, 2)
            loss = cross_entropy(logits, batch["labels"], reduction="sum") / update.targets_per_rank
        else:
            loss = model(**batch, num_items_in_batch=update.targets_per_rank).loss
        assert loss.isfinite()
        loss.backward()


def taken_gradient(model):
    gradients = [weight.grad for weight in model.parameters()]
    whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in gradients]
    gradient = torch.cat([one.flatten() for one in whole])
    model.zero_grad()
    return gradient


def gradients_on_ranks(folder):
    found = {}
    for case, wrapper in itertools.product(CASES, ["ddp", "fsdp"]):
        model = model_of(case)
        wrap = torch.nn.parallel.DistributedDataParallel if wrapper == "ddp" else fully_shard
        wrapped, found[case, wrapper] = wrap(model), []
        for update in loader_of(folder, case).updates(**LIMITS[dist.get_world_size()]):
            backward(wrapped, update, case)
            found[case, wrapper].append(taken_gradient(model))
    alone = loader_of(folder, "documents", rank=0, world_size=1)
    own_group, _ = dist.new_subgroups(1)
    update = next(alone.updates(micro_batch_size=2, group=own_group))
    assert update.targets == update.local_targets
    if dist.get_world_size() > 1:
        with pytest.raises(UsageError, match=r"world_size 1, and the process group has \d ranks"):
            alone.updates(micro_batch_size=2)
    if not dist.get_rank():
        torch.save(found, folder / f"gradients-{dist.get_world_size()}.pt")


def staged_loader(folder):
    stages = [
        {"steps": 2, "seq_len": 16, "global_batch_size": 2},
        {"steps": 2, "global_batch_size": 5},
        {"steps": 2, "seq_len": 64, "packing": "best-fit", "global_batch_size": 4},
    ]
    run = {"sources": {"text": {"path": folder / "text"}}, "stages": stages}
    return RestartableDataLoader.from_config(run)


def train(folder, name, kill_at=None):
    """It is killed within a step, so that the one before it is the last that was saved."""
    model, saved, staged = model_of("documents"), folder / name, name.startswith("staged")
    loader = staged_loader(folder) if staged else loader_of(folder, "documents")
    if saved.exists():
        state = torch.load(saved)
        model.load_state_dict(state["model"])
        loader.load_state_dict(state["loader"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    while loader.epoch < (1 if staged else 2):
        for update in loader.updates(**LIMITS[dist.get_world_size()]):
            backward(wrapped, update, "documents")
            if loader.step == kill_at:
                with contextlib.suppress(RuntimeError):  # another rank may be dead by its end
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
            if not dist.get_rank():
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, saved)
            dist.barrier()


def on_ranks(ranks, function, folder, *arguments, meetings=itertools.count()):  # noqa: B008
    def run(rank, meeting):
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
        function(folder, *arguments)
        dist.destroy_process_group()

    meeting, fork = folder / f"meeting-{next(meetings)}", multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(rank, meeting)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
        process.kill()
    return [process.exitcode for process in processes]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    store_of(folder / "text", TEXTS, seq_len=None)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "text", "la", "##la"]
    (folder / "vocabulary").mkdir()
    (folder / "vocabulary" / "vocab.txt").write_text("\n".join(words + list(map(str, range(29)))))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder / "vocabulary")
    store_of(folder / "bert", TEXTS, seq_len=None, tokenizer=tokenizer)
    return folder


@pytest.fixture(scope="module")
def exits(folder):
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    line = [sys.executable, __file__, folder]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout), done.stderr[-6000:]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no target left")
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_whole_batch_on_any_ranks(folder, exits, case):
    model, expected = model_of(case), []
    for batch in loader_of(folder, case):
        model(**batch).loss.backward()
        expected.append(taken_gradient(model).nan_to_num())
    for ranks in LIMITS:
        assert exits[0][str(ranks)] == [0] * ranks, exits[1]
        found = torch.load(folder / f"gradients-{ranks}.pt")
        for wrapper in ("ddp", "fsdp"):
            torch.testing.assert_close(found[case, wrapper], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KILLS)
def test_a_killed_run_ends_on_the_same_weights_on_other_ranks_and_limits(folder, exits, kind):
    killed = [[-signal.SIGKILL] * ranks for ranks, _ in KILLS[kind]]
    assert exits[0][kind] == [[0], *killed, [0] * 3], exits[1]
    unbroken, resumed = (torch.load(folder / name) for name in (f"{kind}-unbroken", kind))
    assert resumed["loader"] == unbroken["loader"]
    torch.testing.assert_close(resumed["model"], unbroken["model"], atol=1e-5, rtol=1e-4)
    start = model_of("documents").state_dict()
    assert not torch.allclose(resumed["model"]["lm_head.weight"], start["lm_head.weight"])


def summed_gradient(model, dataset, loss_of, ranks, size, **options):
    """Play each rank in turn. Return the first update's gradient, and its micro-batches."""
    limit = {name: options.pop(name) for name in list(options) if name.startswith("micro")}
    options |= {"global_batch_size": size, "world_size": ranks}
    loaders = [RestartableDataLoader(dataset, rank=rank, **options) for rank in range(ranks)]
    updates = [next(loader.updates(**limit)) for loader in loaders]
    batches, targets = [b for one in updates for b in one], sum(u.local_targets for u in updates)
    for batch in batches:
        (loss_of(batch) / targets).backward()
    return taken_gradient(model), batches


def check_against_one_pass(model, dataset, loss_of, ranks, size, count=None, **options):
    batch = next(iter(RestartableDataLoader(dataset, size)))
    if count is None:
        model(**batch).loss.backward()
    else:
        (loss_of(batch) / count).backward()
    expected = taken_gradient(model)
    gradient, batches = summed_gradient(model, dataset, loss_of, ranks, size, **options)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)
    return batches


@pytest.mark.parametrize("workers", [0, 2])
def test_a_mixture_of_packed_rows_with_a_transform_that_changes_labels(folder, workers):
    def without_spaces(sample):
        return sample | {"labels": sample["labels"].masked_fill(sample["input_ids"] == 32, -100)}

    documents, model = HDF5Dataset(folder / "text"), model_of("documents")
    parts = {"a": documents[:15].pack(64, "best-fit"), "b": documents[15:].pack(64, "best-fit")}
    for dataset in Mixture(parts), Mixture(parts).with_transform(without_spaces):
        check_against_one_pass(
            model,
            dataset.for_model(model),
            lambda batch: model(**batch, num_items_in_batch=1).loss,
            ranks=2,
            size=5,
            micro_batch_tokens=64,
            num_workers=workers,
        )


@pytest.mark.parametrize(
    ("change", "uncounted"),
    [
        (lambda ids: {"labels": ids}, 1),
        (lambda ids: {"input_ids": ids.masked_fill(ids == 32, 0), "labels": ids}, 1),
        (lambda ids: {"labels": ids.roll(-1)}, 0),  # shifted by the user
        (lambda ids: {"labels": ids % 3}, 0),  # a class for each token
        (lambda ids: {"labels": ids[0] % 3}, 0),  # and for the text
    ],
)
def test_the_first_label_counts_unless_a_causal_model_skips_it(folder, change, uncounted):
    documents = HDF5Dataset(folder / "text")[:5]
    changed = documents.with_transform(lambda one: one | change(one["input_ids"]))
    [update] = RestartableDataLoader(changed, 5).updates(micro_batch_size=2)
    assert update.targets == sum(changed[n]["labels"].numel() - uncounted for n in range(5))


@pytest.mark.parametrize("way", ["transform", "varlen", "collate_fn"])
def test_filler_has_no_targets_where_the_users_labels_are_the_ids(folder, way):
    def collate(samples):
        ids = torch.stack([one["input_ids"][:7] for one in samples])
        return {"input_ids": ids, "labels": ids}

    dataset = HDF5Dataset(folder / "text", varlen=way == "varlen")[:3]
    options, expected = {"collate_fn": collate}, 3 * 6
    if way != "collate_fn":
        options, expected = {}, dataset.lengths.sum() - 3
        dataset = dataset.with_transform(lambda one: one | {"labels": one["input_ids"]})
    options |= {"global_batch_size": 4, "world_size": 2}
    evaluated, trained = [], []
    for rank in range(2):
        evaluated += evaluation_loader(dataset, rank=rank, **options)
        trained += next(
            RestartableDataLoader(dataset, rank=rank, **options).updates(micro_batch_size=1)
        )
    for batches in evaluated, trained:
        assert sum((batch["labels"][:, 1:] >= 0).sum() for batch in batches) == expected
        assert all(batch["input_ids"].min() >= 0 for batch in batches)


def test_a_filler_pair_moves_no_reward_model(tmp_path):
    records = [{"prompt": f"{n}?", "chosen": "yes" * (n + 1), "rejected": "no"} for n in range(3)]
    dataset = HDF5Dataset(store_of(tmp_path / "s", records, seq_len=None, task="preference"))
    model = transformers.LlamaForSequenceClassification(
        llama(initializer_range=0.3, num_labels=1, pad_token_id=256).config
    )

    def loss_of(batch):
        chosen, rejected = (
            model(batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"]).logits
            for side in ("chosen", "rejected")
        )
        return -logsigmoid(chosen - rejected).sum()

    batches = check_against_one_pass(model, dataset, loss_of, 2, 3, count=3, micro_batch_size=1)
    assert len(batches) == 4


def test_images_keep_to_the_limit_and_give_the_same_gradient(tmp_path):
    from vision_models import processor_and_model

    processor, model = processor_and_model("llava")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    records = [
        {
            "messages": [
                {"role": "user", "content": [{"type": "image"}] * (n % 2) + [text]},
                {"role": "assistant", "content": [text] * (n + 1)},
            ],
            "images": ["red.png"] * (n % 2),
        }
        for n, text in enumerate([{"type": "text", "text": "a cat "}] * 5)
    ]
    store = store_of(tmp_path / "s", records, seq_len=None, tokenizer=processor)
    dataset = HDF5Dataset(store, image_processor=processor, blank_image=True).for_model(model)

    def loss_of(batch):
        return model(**batch, num_items_in_batch=1).loss

    model = copy.deepcopy(model).requires_grad_(False)
    model.lm_head.requires_grad_(True)
    head, most = model.lm_head, 2 * int(dataset.lengths.max())
    model(**next(iter(RestartableDataLoader(dataset, 5)))).loss.backward()
    expected = taken_gradient(head)
    options = {"micro_batch_tokens": most, "num_workers": 2}
    gradient, batches = summed_gradient(head, dataset, loss_of, 2, 5, **options)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)
    assert all(batch["input_ids"].numel() <= most and "pixel_values" in batch for batch in batches)


def test_the_cursor_stays_when_another_rank_has_failed(folder, monkeypatch):
    def all_reduce(*_, **__):
        raise RuntimeError("Connection closed by peer")

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        loader = loader_of(folder, "documents")
        updates = loader.updates(micro_batch_size=3)
        next(updates)
        monkeypatch.setattr(dist, "all_reduce", all_reduce)
        with pytest.raises(RuntimeError, match="peer"):
            next(updates)
        assert loader.step == 1
    finally:
        dist.destroy_process_group()


def test_micro_batches_are_counted_before_they_go_to_the_device(folder):
    [plain, moved] = (
        next(loader_of(folder, "documents", device=device).updates(micro_batch_size=3))
        for device in (None, "meta")
    )
    assert moved.targets == plain.targets > 0
    assert [batch["input_ids"].is_meta for batch in [*moved, *moved[1:]]] == [True] * 5


if __name__ == "__main__":
    where = Path(sys.argv[1])
    model_of("documents"), model_of("mlm")  # so that the forks need not import their code
    codes = {ranks: on_ranks(ranks, gradients_on_ranks, where) for ranks in LIMITS}
    for kind, kills in KILLS.items():
        starts = [
            (1, f"{kind}-unbroken", None),
            *((n, kind, at) for n, at in kills),
            (3, kind, None),
        ]
        codes[kind] = [on_ranks(ranks, train, where, *more) for ranks, *more in starts]
    print(json.dumps(codes))
