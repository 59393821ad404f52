"""Experts that are added under DDP or FSDP train as they do in one process."""

import pytest
import torch
from expert_support import IDS, tiny
from ranks import on_ranks
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import growkit
from growkit.trace import lazy

pytestmark = pytest.mark.filterwarnings("ignore")


def losses(rank, family, wrap):
    torch.manual_seed(0)
    model, ids = tiny(family).train(), IDS[rank : rank + 1] if wrap else IDS[:2]
    model = wrap(model) if wrap else model
    optimizer, found = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-5), []
    for step in range(4):
        if step == 1:
            growkit.grow(model, IDS, growkit.Experts(4, slices=2), optimizer=optimizer, inplace=True)
        found.append(model(ids, labels=ids).loss)
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach()


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


@pytest.mark.parametrize(("family", "wrap"), [("Olmo", DistributedDataParallel), ("Llama", sharded)])
def test_the_losses_are_those_of_one_process(family, wrap, monkeypatch):
    monkeypatch.setattr(lazy, "LARGE", 100)
    by_rank = on_ranks(2, losses, family, wrap)
    torch.testing.assert_close(torch.stack(by_rank).mean(0), losses(0, family, None), atol=1e-3, rtol=0)
