"""Growth in the middle of training."""

import copy

import pytest
import torch
from support import mlp, same_state
from torch import nn, optim

import growkit

X, Y = torch.randn(32, 6, generator=torch.Generator().manual_seed(1)).split([4, 2], 1)
OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.01),
    "adam": lambda parameters: optim.Adam(parameters, 0.01, amsgrad=True),
    "adamw": lambda parameters: optim.AdamW(parameters, 0.01),
    "rmsprop": lambda parameters: optim.RMSprop(parameters, 0.001),
}


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), Y).backward()
        optimizer.step()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_old_entries_take_the_step_they_would_have_taken(kind, inplace):
    model = mlp(4, 5, 2)
    optimizer = OPTIMIZERS[kind](model.parameters())
    train(model, optimizer, 5)
    control, control_optimizer = copy.deepcopy((model, optimizer))
    grown = growkit.expand(model, X, 3, optimizer=optimizer, inplace=inplace)
    train(grown, optimizer)
    train(control, control_optimizer)
    torch.testing.assert_close(grown[0].weight[:5], control[0].weight)
    torch.testing.assert_close(grown[2].weight[:, :5], control[2].weight)
    assert grown[2].weight[:, 5:].all()


def test_groups_and_a_scheduler_go_on():
    model = mlp(4, 5, 2)
    optimizer = optim.AdamW(
        [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}], 0.2
    )
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer)
    scheduler.step()
    grown = growkit.expand(model, X, strategy="lateral", optimizer=optimizer)
    grown = growkit.expand(grown, X, 3, optimizer=optimizer)
    train(grown, optimizer)
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.025, 0.05]
    for group, layer in zip(optimizer.param_groups, (grown[0], grown[2]), strict=True):
        assert set(map(id, group["params"])) == set(map(id, layer.parameters()))


def test_new_entries_move_by_at_most_the_learning_rate_late_in_training():
    model = mlp(4, 5, 2)
    optimizer = optim.Adam(model.parameters(), 1e-4)
    train(model, optimizer)
    for state in optimizer.state.values():
        state["step"] += 10_000
        state["exp_avg_sq"].fill_(1e-12)
    grown = growkit.expand(model, X, 3, optimizer=optimizer)
    moves = []
    for _ in range(300):
        before = grown[2].weight[:, 5:].clone()
        train(grown, optimizer)
        moves.append((grown[2].weight[:, 5:] - before).abs().max().item() / 1e-4)
    assert 0.5 < max(moves[:100]) < 1.01
    assert max(moves) < 1.5


def test_the_carried_state_loads_into_a_new_optimizer():
    model = mlp(4, 5, 2)
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    grown = growkit.expand(model, X, 3, optimizer=optimizer)
    fresh = optim.Adam(grown.parameters())
    fresh.load_state_dict(optimizer.state_dict())
    train(grown, fresh)
    assert fresh.state[grown[0].weight]["step"] == 2


def test_an_optimizer_that_cannot_be_carried_is_refused_first():
    model = mlp(4, 5, 2)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match="none of this model's parameters"):
        growkit.expand(model, X, 3, inplace=True, optimizer=optim.SGD(mlp(4, 2).parameters()))
    assert same_state(model.state_dict(), state)


def test_carry_takes_a_fisher_and_an_average_along():
    model = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 2))
    fisher = {name: torch.rand_like(parameter) for name, parameter in model.named_parameters()}
    grown = growkit.expand(model, X, 3)
    carried = growkit.carry(grown, fisher)
    assert torch.equal(carried["2.weight"], nn.functional.pad(fisher["2.weight"], (0, 3)))
    assert same_state(growkit.carry(grown, model.state_dict(), "weights"), grown.state_dict())
    with pytest.raises(growkit.GrowkitError, match="before the growth"):
        growkit.carry(grown, carried)
