"""`new_entries`, `freeze_old` and `unfreeze`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from checks import randomise
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from support import Net, images, mlp, small_cnn
from sweep_transformers import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

import growkit


def skipping(module, x):
    return x + module.branch(x)


def residual():
    blocks = (Net(skipping, branch=mlp(5, 4, 5)) for _ in range(2))
    return nn.Sequential(*small_cnn(), nn.Sequential(*blocks), nn.Linear(5, 3))


GROWTHS = {
    "widen": lambda model, x, **options: growkit.expand(model, x, 2, **options),
    "lateral": lambda model, x, **options: growkit.expand(model, x, strategy="lateral", **options),
    "depth": lambda model, x, **options: growkit.expand(model, x, strategy="depth", **options),
    "blocks": lambda model, x, **options: growkit.deepen(model, x, 2, **options),
}


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def check_only_new_entries_moved(model, before):
    masks, moved = growkit.new_entries(model), 0
    for name, tensor in model.state_dict().items():
        is_new = masks.get(name, torch.zeros_like(tensor, dtype=torch.bool))
        assert torch.equal(tensor[~is_new], before[name][~is_new]), name
        moved += int((tensor != before[name]).sum())
    assert moved > 0.5 * sum(int(mask.sum()) for mask in masks.values())


@pytest.mark.parametrize("kind", GROWTHS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_old_entries_stay_under_weight_decay(kind, is_loaded, tmp_path):
    model, x = randomise(residual(), images()), images()
    grown = GROWTHS[kind](model, x)
    if is_loaded:
        growkit.save(grown, tmp_path / "grown.safetensors")
        grown = growkit.load(tmp_path / "grown.safetensors", residual())
    masks = growkit.new_entries(grown)
    assert sum(int((~mask).sum()) for mask in masks.values()) == sum(p.numel() for p in model.parameters())
    optimizer, before = torch.optim.AdamW(grown.parameters(), 0.01, weight_decay=0.5), state_of(grown)
    growkit.freeze_old(grown, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        grown.train()(x).square().sum().backward()
        optimizer.step()
    check_only_new_entries_moved(grown, before)
    old = [p for name, p in grown.named_parameters() if not masks[name].any()]
    assert old and all(p.grad is None and p not in optimizer.state for p in old)


def test_a_second_growth_trains_its_own_entries():
    model, x = residual(), images()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    for kind in ("blocks", "widen"):
        GROWTHS[kind](model, x, optimizer=optimizer, inplace=True)
        growkit.freeze_old(model, optimizer)
        before = state_of(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        check_only_new_entries_moved(model, before)


def test_in_the_transformers_trainer_after_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    growkit.save(growkit.expand(tiny("LlamaForCausalLM"), ids := torch.arange(8)[None], 8), tmp_path / "wide")
    growkit.freeze_old(model := AutoModelForCausalLM.from_pretrained(tmp_path / "wide"))
    before = state_of(model)
    settings = TrainingArguments(
        tmp_path, max_steps=3, weight_decay=0.5, report_to=[], save_strategy="no", use_cpu=True
    )
    Trainer(model, settings, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}] * 4).train()
    check_only_new_entries_moved(model, before)


def test_in_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = growkit.expand(small_cnn(), images(), 2)
            growkit.freeze_old(self.network)

        def training_step(self, batch):
            return self.network(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0.5)

    before = state_of((module := Module()).network)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=3, accelerator="cpu", **quiet).fit(
        module, torch.utils.data.DataLoader(images(batch=12), 4)
    )
    check_only_new_entries_moved(module.network, before)


def test_a_model_that_has_not_grown():
    with pytest.raises(growkit.GrowkitError, match="not been grown"):
        growkit.freeze_old(small_cnn())


def fit(model, x, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        (model.train()(x) - 1).square().sum().backward()
        optimizer.step()


def shifted(model):
    return {n: t + 0.125 if t.is_floating_point() else t.clone() for n, t in model.state_dict().items()}


def edit_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


EVENTS = {
    "load": lambda model: model.load_state_dict(shifted(model)),
    "assign": lambda model: model.load_state_dict(shifted(model), assign=True),
    "edit": edit_data,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "convert": lambda model: model.double().float(),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "synchronise": nn.SyncBatchNorm.convert_sync_batchnorm,
    "again": growkit.freeze_old,
}
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 1e-3, 0.9, weight_decay=0.5, nesterov=True),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.5, fused=True),
    lambda parameters: torch.optim.RMSprop(parameters, 1e-3, weight_decay=0.5, foreach=True),
]


@pytest.fixture(scope="module")
def grown_models():
    torch.manual_seed(0)
    model, x = randomise(residual(), images()), images()
    both = growkit.grow(model, x, [growkit.Deepen(blocks=1), growkit.Widen(channels=1)])
    return [both, *(grow(model, x) for grow in GROWTHS.values())]


@settings(max_examples=20)
@given(st.integers(0, 4), st.lists(st.sampled_from(list(EVENTS)), max_size=3), st.sampled_from(OPTIMIZERS))
def test_whatever_happens_to_a_frozen_model_training_moves_only_new_entries(grown_models, kind, events, make):
    growkit.freeze_old(model := copy.deepcopy(grown_models[kind]))
    for event in [*events, None]:
        before, masks = state_of(model), growkit.new_entries(model)
        fit(model, images(), make(model.parameters()))
        check_only_new_entries_moved(model, before)
        assert not any(p.grad[~masks[n]].any() for n, p in model.named_parameters() if p.grad is not None)
        result = event and EVENTS[event](model)
        model = result if isinstance(result, nn.Module) else model


def test_also_names_what_trains_whole_with_its_statistics(grown_models):
    model = copy.deepcopy(grown_models[1])
    (first, norm), head = (
        next((n, m) for n, m in model.named_modules() if hasattr(m, "running_mean")),
        model[-1],
    )
    with pytest.raises(growkit.GrowkitError, match="no layer matches 'head'"):
        growkit.freeze_old(model, also=["head"])
    assert all(parameter.requires_grad for parameter in model.parameters())
    growkit.freeze_old(model, also=[first, f"{len(model) - 1}.*"])
    before = copy.deepcopy((norm, head, model[0]))
    fit(model, images())
    assert (norm.running_mean != before[0].running_mean).all() and (head.weight != before[1].weight).all()
    assert torch.equal(model[0].weight[:-2], before[2].weight[:-2])


@pytest.mark.parametrize("kind", [1, 4])
def test_unfreeze_returns_flags_groups_and_statistics(grown_models, kind):
    model = copy.deepcopy(grown_models[kind])
    fixed, left_out, *rest = reversed(list(model.named_parameters()))
    fixed[1].requires_grad_(False)
    groups = [{"params": [pair for pair in rest[::-1] if pair[1].ndim == ndim]} for ndim in (4, 1, 2)]
    optimizer = torch.optim.AdamW(groups, 0.01)
    names = [list(group["param_names"]) for group in optimizer.param_groups]
    for _ in range(2):
        growkit.freeze_old(model, optimizer)
        fit(model, images(), optimizer)
    growkit.unfreeze(model, optimizer)
    assert [group["param_names"] for group in optimizer.param_groups] == names
    assert b"growkit.sparse" not in pickle.dumps(model)
    before = state_of(model)
    fit(model, images(), optimizer)
    assert {n for n, t in model.state_dict().items() if torch.equal(t, before[n])} == {fixed[0], left_out[0]}
    assert left_out[1].requires_grad and not fixed[1].requires_grad


class Averaging(nn.Module):
    """A running mean written by hand, and one that its parent updates."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.scale = nn.Module()
        self.scale.register_buffer("value", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            self.scale.value.lerp_(x.detach().std(), 0.1)
        return (x - self.mean) / self.scale.value


@pytest.mark.parametrize("spectral", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_other_running_statistics_of_old_layers_stay(spectral):
    blocks = nn.Sequential(*(Net(skipping, branch=mlp(6, 4, 6)) for _ in range(2)))
    model, x = nn.Sequential(spectral(nn.Linear(5, 6)), Averaging(), blocks).eval(), torch.randn(8, 5)
    growkit.freeze_old(deep := growkit.deepen(model, x, 1))
    before = state_of(deep)
    fit(deep, x)
    check_only_new_entries_moved(deep, before)
    growkit.unfreeze(deep)
    deep(x)
    assert not any(torch.equal(buffer, before[name]) for name, buffer in deep.named_buffers())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kinds", [("blocks", "widen"), ("widen", "blocks"), ("widen", "widen")], ids=str)
def test_a_frozen_model_grows_into_a_frozen_one(grown_models, kinds, inplace):
    model = copy.deepcopy(grown_models[1 + list(GROWTHS).index(kinds[0])])
    growkit.freeze_old(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5))
    model = GROWTHS[kinds[1]](model, images(), optimizer=optimizer, inplace=inplace)
    # Weight decay moves whatever is free and not zero.
    model.load_state_dict(shifted(model))
    before = [parameter.clone() for parameter in model.parameters()]
    fit(model, images(), optimizer, 3)
    same = sum(int((p == old).sum()) for p, old in zip(model.parameters(), before, strict=True))
    assert same == sum(p.numel() for p in residual().parameters())
    growkit.unfreeze(model, optimizer)
    assert (
        len(optimizer.param_groups[0]["params"])
        == sum(p.requires_grad for p in model.parameters())
        == len(before)
    )


def test_reentrant_checkpoints_reach_new_blocks_and_no_earlier_ones():
    def forward(model, x):
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=True) if model.training else block(x)
            needed.append(x.requires_grad)
        return x

    blocks = nn.ModuleList(Net(skipping, branch=mlp(5, 4, 5)) for _ in range(2))
    needed, x = [], torch.randn(8, 5)
    growkit.freeze_old(deep := growkit.deepen(Net(forward, blocks=blocks).eval(), x, where="blocks.0"))
    before = state_of(deep)
    with pytest.warns(UserWarning, match="None of the inputs"):
        fit(deep, x)
    check_only_new_entries_moved(deep, before)
    assert needed[-3:] == [False, True, True]


def test_a_resized_weight_is_not_left_to_train_and_a_dropped_model_is_freed(grown_models):
    growkit.freeze_old(model := copy.deepcopy(grown_models[1]))
    model[-1].weight.data = torch.ones(4, 5 + 2)
    with pytest.raises(growkit.GrowkitError, match="now has the shape"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect(1)
    assert weight() is None or (gc.collect() and weight() is None)


def on_two_ranks(rank, model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def whole(network):
        return {
            n: t.full_tensor() if hasattr(t, "full_tensor") else t.clone()
            for n, t in network.state_dict().items()
        }

    x, results = images() + rank, []
    for way in ("frozen, then sharded", "sharded, then frozen", "data parallel"):
        network = wrapped = copy.deepcopy(model)
        if way == "frozen, then sharded":
            growkit.freeze_old(network)
        if way == "data parallel":
            wrapped = nn.parallel.DistributedDataParallel(network)
        else:
            for part in (network[-2], network):
                fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        if way != "frozen, then sharded":
            growkit.freeze_old(wrapped)
        fit(wrapped, x, steps=3)
        results.append(whole(network))
    growkit.unfreeze(wrapped)
    fit(wrapped, x)
    return results, whole(network)


def test_freezing_follows_sharding_and_data_parallel(grown_models):
    model = copy.deepcopy(grown_models[0])
    (results, unfrozen), (_, other) = on_ranks(2, on_two_ranks, model)
    before = state_of(model)
    for result in results:
        model.load_state_dict(result)
        check_only_new_entries_moved(model, before)
    assert torch.equal(unfrozen["0.weight"], other["0.weight"])
    assert (unfrozen["0.weight"] != before["0.weight"]).all()
