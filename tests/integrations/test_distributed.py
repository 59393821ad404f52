"""DistributedDataParallel and FSDP, on one rank."""

import pytest
import torch
import torch.distributed as dist
from support import mlp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import growkit

X = torch.randn(8, 20, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def backward(model, times=4):
    for _ in range(times):
        model.zero_grad()
        model(X).square().sum().backward()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("static_graph", [False, True])
def test_ddp_keeps_its_group_and_hook(inplace, static_graph):
    group, calls = dist.new_group([0]), []
    model = DistributedDataParallel(mlp(20, 4, 2), process_group=group, static_graph=static_graph)

    def hook(state, bucket):
        state.append(bucket.buffer().numel())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model.register_comm_hook(calls, hook)
    backward(model)
    grown = growkit.expand(model, X, 3, inplace=inplace)
    calls.clear()
    backward(grown)
    assert grown.process_group is model.process_group is group
    assert calls == [sum(parameter.numel() for parameter in grown.parameters())] * 4


@pytest.mark.parametrize("inplace", [False, True])
def test_ddp_keeps_a_builtin_hook(inplace):
    model = DistributedDataParallel(mlp(20, 4, 2))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    backward(grown := growkit.expand(model, X, 3, inplace=inplace))
    gradient = grown.module[2].weight.grad
    assert gradient.any() and torch.equal(gradient, gradient.half().float())


def test_powersgd_goes_on_with_new_buckets(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = DistributedDataParallel(mlp(20, 30, 2))
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    backward(model)
    backward(growkit.expand(model, X, 3, inplace=True))
    assert torch.linalg.matrix_rank(model.module[0].weight.grad) == 1


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp1_and_a_copy_or_a_part_under_fsdp2_are_refused_in_any_state(version):
    inner = mlp(20, 4, 2)
    if version == 1:
        model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = fully_shard(inner, mesh=init_device_mesh("cpu", (1,)))
    for _ in range(2):
        for part in (model, torch.nn.Sequential(model), inner, inner[0]):
            with pytest.raises(growkit.GrowkitError, match="sharded by FSDP"):
                growkit.expand(part, X, 3, inplace=version == 1 or part is inner[0])
        with torch.no_grad():
            model(X)
