"""Optimizers beyond SGD and Adam, their wrappers, and averaged copies."""

import copy

import pytest
import timm.optim
import timm.utils
import torch
from support import same_state
from torch import nn, optim

import growkit

X, Y = torch.randn(32, 22, generator=torch.Generator().manual_seed(1)).split([20, 2], 1)
TORCH = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop"]
TIMM = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"])


def net():
    """Growth by 6 takes layers past the size from which Adafactor factors, and swaps their longer axes."""
    return nn.Sequential(nn.Linear(20, 14), nn.Tanh(), nn.Linear(14, 18), nn.Tanh(), nn.Linear(18, 2))


def loss_of(model):
    return nn.functional.mse_loss(model(X), Y)


def train(model, *optimizers, steps=3):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward(create_graph=getattr(optimizers[0], "is_second_order", False))
        for optimizer in optimizers:
            optimizer.step()


def make(name, model):
    if name in TORCH:
        return getattr(optim, name)(model.parameters(), 1e-3)
    if name == "fused sgd":
        return optim.SGD(model.parameters(), 1e-2, momentum=0.9, fused=True)
    if name == "transformers":
        return pytest.importorskip("transformers").Adafactor(model.parameters())
    return timm.optim.create_optimizer_v2(model, name, lr=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*TORCH, *TIMM, "lookahead_adam", "fused sgd", "transformers"])
def test_every_optimizer_trains_on(name):
    model = net()
    with torch.compiler.set_stance("force_eager"):
        train(model, optimizer := make(name, model), steps=7)
    for options in ({"channels": 6}, {"strategy": "lateral"}):
        model = growkit.expand(model, X, optimizer=optimizer, **options)
        before, start = loss_of(model), copy.deepcopy(model.state_dict())
        with torch.compiler.set_stance("force_eager"):
            train(model, optimizer, steps=7)
        assert loss_of(model) < before
        assert [key for key, tensor in model.state_dict().items() if torch.equal(tensor, start[key])] == []
        # Slow weights that started at zero would halve the random side of the new channels.
        torch.testing.assert_close(
            model[0].weight[14:].norm(), start["0.weight"][14:].norm(), rtol=0.1, atol=0
        )
    assert model[4].weight[:, 18:].any()


def test_added_layers_go_to_the_optimizer_of_their_kind():
    model = net()
    muon = optim.Muon([p for p in model.parameters() if p.ndim == 2])
    adamw = optim.AdamW([p for p in model.parameters() if p.ndim == 1])
    train(model, muon, adamw)
    grown = growkit.expand(model, X, strategy="depth", optimizer=(muon, adamw))
    for optimizer, rank in ((muon, 2), (adamw, 1)):
        assert set(optimizer.param_groups[0]["params"]) == {p for p in grown.parameters() if p.ndim == rank}


class Slow:
    """Lookahead as it is often written, with its weights in a list and no base class."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.anchors = [[p.detach().clone() for p in group["params"]] for group in self.param_groups]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter, anchor in zip(self.param_groups[0]["params"], self.anchors[0], strict=True):
            parameter.copy_(anchor.lerp_(parameter, 0.5))


@pytest.mark.parametrize(
    "options", [{"channels": 3}, {"channels": 3, "init": "split"}, {"strategy": "depth"}]
)
def test_slow_weights_of_a_wrapper_follow_the_model(options):
    model = net()
    train(model, optimizer := Slow(optim.Adam(model.parameters())))
    grown = growkit.expand(model, X, optimizer=optimizer, **options)
    torch.testing.assert_close(optimizer.anchors[0], optimizer.param_groups[0]["params"])
    train(grown, optimizer)
    assert loss_of(grown) < loss_of(model)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda o, p: o.state[p].update(projection=torch.randn(3, 3)),
        lambda o, p: o.state[p].update(exp_avg=torch.zeros_like(p, dtype=torch.uint8)),
        lambda o, p: o.state[p].update(mask=(p > 0).float()),
        lambda o, p: o.state[p].update(factors=[torch.eye(14), torch.eye(20)]),
        lambda o, p: o.state.update(flat=torch.randn(50)),
        lambda o, p: setattr(o, "buckets", [[p]]),
    ],
)
def test_an_unknown_state_is_refused_before_anything_changes(spoil):
    model = net()
    first, second = optim.Adam(model[2].parameters()), optim.Adam(model[0].parameters())
    train(model, first, second)
    spoil(second, model[0].weight)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match="can't carry Adam"):
        growkit.expand(model, X, 3, optimizer=[first, second], inplace=True)
    assert same_state(model.state_dict(), state)
    assert first.state[model[2].weight]["exp_avg"].shape == (18, 14)


@pytest.mark.parametrize("way", ["closure", "keyword", "reloaded", "fused", "maximize"])
def test_the_limit_on_first_steps_holds_and_reads_nothing_back(way, monkeypatch):
    model, settings = net(), {"lr": 1e-4, "fused": way == "fused", "maximize": way == "maximize"}
    train(model, optimizer := optim.Adam(model.parameters(), **settings), steps=1)
    for state in optimizer.state.values():
        state["step"] += 10_000
        state["exp_avg_sq"].fill_(1e-12)
    grown = growkit.expand(model, X, 3, optimizer=optimizer)
    if way == "reloaded":
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), optim.Adam(grown.parameters())
        optimizer.load_state_dict(saved)

    def closure():
        grown.zero_grad()
        loss_of(grown).backward()

    moves = []
    for _ in range(100):
        before = grown[4].weight[:, 18:].clone()
        with monkeypatch.context() as patch:
            for name in ("item", "__bool__", "__float__") if way == "fused" else ():
                patch.setattr(torch.Tensor, name, None)
            optimizer.step(closure=closure) if way == "keyword" else optimizer.step(closure)
        moves.append((grown[4].weight[:, 18:] - before).abs().max().item() / 1e-4)
    assert 0.5 < max(moves) < 1.01
    assert optimizer.state[grown[4].weight].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    "options", [{"channels": 3}, {"channels": 3, "init": "split"}, {"strategy": "lateral"}]
)
@pytest.mark.parametrize("kind", [optim.swa_utils.AveragedModel, timm.utils.ModelEmaV3])
def test_an_averaged_copy_computes_what_it_did(kind, options):
    model = nn.Sequential(nn.Linear(20, 6), nn.LayerNorm(6), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    average = kind(model)
    train(model, optim.Adam(model.parameters(), 0.1))
    expected, grown = average(X), growkit.expand(model, X, **options)
    reloaded = kind(grown)
    reloaded.load_state_dict(growkit.carry(grown, average.state_dict(), "weights"))
    torch.testing.assert_close(reloaded(X), expected)
    torch.testing.assert_close(growkit.carry(grown, average)(X), expected)
    assert same_state(average.state_dict(), reloaded.state_dict())
    with pytest.raises(growkit.GrowkitError, match="already"):
        growkit.carry(grown, average)
