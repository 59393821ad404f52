"""Growth under `fully_shard`, and of distributed checkpoints, against the same run in one process."""

import io
import multiprocessing
import os
import pickle
import resource
import runpy
import signal
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from ranks import on_ranks
from schedule_support import STAGES, llama
from support import mlp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import growkit
from growkit.trace import lazy

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = torch.randint(32, (12, 6, 8), generator=torch.Generator().manual_seed(0))
GROWTH = [growkit.Deepen(blocks=2), growkit.Widen(channels=8)]


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(lazy, "LARGE", 100)


def is_one_of_several():
    return distributed.is_initialized()


def start(model):
    if is_one_of_several():
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def losses(model, optimizer, steps, schedule=None):
    """Each rank takes its part of every batch."""
    rank, count = (distributed.get_rank(), distributed.get_world_size()) if is_one_of_several() else (0, 1)
    found = []
    for step in steps:
        if schedule:
            schedule.begin_step(step, optimizer)
        (loss := model.train()(ids := BATCHES[step, rank::count], labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def check_same(by_rank, expected):
    torch.testing.assert_close(torch.stack(by_rank).mean(0), expected, atol=1e-3, rtol=0)


def grown_midway(rank):
    model, optimizer = start(llama())
    before = losses(model, optimizer, range(3))
    with torch.no_grad():
        model.eval()(BATCHES[0])  # That leaves the outermost weights gathered.
    growkit.grow(
        model, BATCHES[0] if rank == 0 else BATCHES[1, :2], GROWTH, inplace=True, optimizer=optimizer
    )
    assert len(model.model.layers) == 6 and model.config.hidden_size == 24
    if is_one_of_several():
        assert all(isinstance(layer, distributed.fsdp.FSDPModule) for layer in model.model.layers)
        for parameter in model.parameters():
            assert parameter.placements == optimizer.state[parameter]["exp_avg"].placements == (Shard(0),)
    return torch.cat([before, losses(model, optimizer, range(3, 8))])


@pytest.fixture(scope="module")
def expected():
    return grown_midway(0)


@pytest.mark.parametrize("count", [2, 3])
def test_a_run_that_grows_midway_has_the_losses_of_one_process(count, expected):
    check_same(on_ranks(count, grown_midway), expected)


def save(model, optimizer, folder):
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )


def load(model, optimizer, folder, **options):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**options))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def first_part(rank, folder):
    losses(*(run := start(llama())), range(3))
    save(*run, folder)


def second_part(rank, folder):
    run = start(transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)))
    load(*run, folder)
    return losses(*run, range(3, 8))


def expand(source, *words, status=0):
    words = ["expand", source, "--model", "schedule_support:llama", "--blocks", 2, "-n", 8, *words]
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def test_a_checkpoint_of_two_ranks_grows_and_resumes_on_three(tmp_path):
    on_ranks(2, first_part, tmp_path / "step-3")
    assert "1 optimizer(s)" in expand(tmp_path / "step-3")
    load(*(run := start(llama())), tmp_path / "step-3")
    expand(tmp_path / "step-3", "-o", tmp_path / "weights.safetensors")
    grown = growkit.load(folder := tmp_path / "step-3-grown")
    torch.testing.assert_close(grown(BATCHES[0]).logits, run[0](BATCHES[0]).logits)
    torch.testing.assert_close(
        grown.state_dict(), growkit.load(tmp_path / "weights.safetensors").state_dict()
    )
    # The command makes its own example, so it draws other new rows than `grow` does.
    growkit.grow(run[0], BATCHES[0], GROWTH, inplace=True, optimizer=run[1])
    run[0].load_state_dict(grown.state_dict())
    check_same(on_ranks(3, second_part, folder), losses(*run, range(3, 8)))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize("writer", ["trainer", "lightning"])
def test_the_layouts_of_trainers_stay(writer, tmp_path):
    losses(*(run := start(llama())), range(1))
    (old := tmp_path / "old").mkdir()
    weights, state = get_state_dict(*run)
    if writer == "trainer":
        stores = {"pytorch_model_fsdp_0": {"model": weights}, "optimizer_0": {"optimizer": state}}
        (old / "trainer_state.json").write_text('{"global_step": 1, "best_metric": 2}')
        (old / "rng_state_1.pth").touch()
    else:
        stores = {"": {"state_dict": weights, "optimizer_0": state}}
        kept = {"keeper": {"best_model_path": "old"}}
        torch.save({"pytorch-lightning_version": "2", "global_step": 1, "callbacks": kept}, old / "meta.pt")
    for name, content in stores.items():
        dcp.save(content, checkpoint_id=old / name)
    expand(old, "-o", new := tmp_path / "new")
    grown = get_state_dict(*start(growkit.load(new)))
    for name, content in stores.items():
        read = {key: grown[value is state] for key, value in content.items()}
        dcp.load(read, checkpoint_id=new / name)
    name = "model.embed_tokens.weight"
    assert torch.equal(grown[1]["state"][name]["exp_avg"][:, :16], state["state"][name]["exp_avg"])
    if writer == "trainer":
        assert (new / "rng_state_1.pth").exists() and '"best_metric": null' in (
            new / "trainer_state.json"
        ).read_text()
    else:
        assert torch.load(new / "meta.pt") == {
            "pytorch-lightning_version": "2",
            "global_step": 1,
            "callbacks": {},
        }


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("fault", ["would run code", "files of every rank", "can't write"])
def test_a_checkpoint_that_cannot_be_grown_leaves_nothing(fault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_part(0, old := tmp_path / "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "would run code":
        (old / ".metadata").write_bytes(pickle.dumps(Hostile()))
    elif fault == "files of every rank":
        next(old.glob("*.distcp")).unlink()
    else:
        write = dcp.save

        def on_a_full_disk(*args, **kwargs):
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
            try:
                write(*args, **kwargs)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        monkeypatch.setattr(dcp, "save", on_a_full_disk)
    assert fault in expand(old, status=1)
    assert os.listdir() == ["old"]


def test_a_kill_during_the_write_leaves_the_source_whole(tmp_path):
    first_part(0, old := tmp_path / "old")
    before, write = {file.name: file.read_bytes() for file in old.iterdir()}, dcp.save

    def killed():
        torch.set_num_threads(1)  # A fork has none of its parent's threads.
        dcp.save = lambda *args, **kwargs: (write(*args, **kwargs), os.kill(os.getpid(), signal.SIGKILL))
        expand(old)

    (process := multiprocessing.get_context("fork").Process(target=killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (tmp_path / "old-grown").exists()
    assert {file.name: file.read_bytes() for file in old.iterdir()} == before
    expand(old)
    assert sorted(os.listdir(tmp_path)) == ["old", "old-grown"]


class FailsOnOneRank(growkit.Widen):
    def prove(self, trial):
        if distributed.get_rank() == 1:
            raise growkit.GrowkitError("out of memory")
        return super().prove(trial)


def refused(rank):
    model, optimizer = start(llama())
    before, errors = losses(model, optimizer, range(2)), []
    for steps in (
        [GROWTH[0], growkit.Widen(channels=8, only="nothing")],
        [GROWTH[0], FailsOnOneRank(channels=8)],
    ):
        with pytest.raises(growkit.GrowkitError) as error:
            growkit.grow(model, BATCHES[0], steps, inplace=True, optimizer=optimizer)
        errors.append(str(error.value))
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    split = parallelize_module(mlp(4, 6, 2), mesh["tensor"], {"0": ColwiseParallel()})
    with pytest.raises(growkit.GrowkitError, match=r"tensor-parallel.*growkit expand"):
        growkit.expand(fully_shard(split, mesh=mesh["data"]), torch.randn(2, 4), 2, inplace=True)
    return errors, torch.cat([before, losses(model, optimizer, range(2, 4))])


def test_a_refusal_reaches_every_rank_and_the_run_goes_on():
    (first, second), found = zip(*on_ranks(2, refused), strict=True)
    assert first[0] == second[0] and "nothing" in first[0]
    assert "different ways" in first[1] and second[1] == "out of memory"
    check_same(found, losses(*start(llama()), range(4)))


def with_options(rank):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, 2)
    )
    model[0].requires_grad_(False)
    mesh, policy = (
        init_device_mesh("cpu", (1, 2), mesh_dim_names=("copy", "shard")),
        MixedPrecisionPolicy(output_dtype=torch.float64),
    )
    fully_shard(
        model[3], mesh=mesh, reshard_after_forward=False, shard_placement_fn=lambda p: Shard(p.ndim - 1)
    )
    fully_shard(model, mesh=mesh, mp_policy=policy).set_modules_to_forward_prefetch([model[3]])
    model.set_gradient_divide_factor(4.0)
    model.set_force_sum_reduction_for_comms(True)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(5, 4)
    for _ in range(2):
        model.train()(x).sum().backward()
        optimizer.step()
        gradient, before = model[4].bias.grad, model.eval()(x)
        optimizer.zero_grad()
        growkit.expand(model, x, 4, inplace=True, optimizer=optimizer)
        torch.testing.assert_close(model(x), before, atol=1e-5, rtol=0)
    assert before.dtype == torch.float64 and not model[0].weight.requires_grad
    model.reshard(), model[3].reshard()
    assert model[3].weight.placements[-1] == Shard(1) and model[3].weight.shape == (20, 20)
    return gradient.full_tensor()


def test_the_options_of_the_sharding_stay():
    assert on_ranks(2, with_options)[0].tolist() == [2.5, 2.5]


def scheduled(rank, folder, first=0):
    model, optimizer = start(llama())
    schedule = growkit.GrowthSchedule(model, BATCHES[0], 12, stages=STAGES)
    if first:
        load(model, optimizer, folder, allow_partial_load=True)
        return losses(model, optimizer, range(first, 12), schedule)
    gathers, layer = [], model.model.layers[0]
    if is_one_of_several():
        group = layer._get_fsdp_state()._fsdp_param_group
        group.unshard = lambda *args, unshard=group.unshard, **kwargs: gathers.append(
            unshard(*args, **kwargs)
        )
    early = losses(model, optimizer, range(4), schedule)
    assert not gathers and not any(optimizer.state.get(parameter) for parameter in layer.parameters())
    if is_one_of_several():
        save(model, optimizer, folder)
    return torch.cat([early, losses(model, optimizer, range(4, 12), schedule)])


def test_the_schedule_has_the_losses_of_one_process_and_resumes_on_more_ranks(tmp_path):
    expected = scheduled(0, tmp_path)
    check_same(on_ranks(2, scheduled, tmp_path), expected)
    check_same(on_ranks(3, scheduled, tmp_path, 4), expected[4:])


def example(rank):
    script = Path(__file__).parents[2] / "examples" / "grow_under_fsdp.py"
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script))["main"]([__file__, "--steps=6", "--width=16"])
    return output.getvalue()


def test_the_example_grows_and_learns():
    said = on_ranks(1, example)[0]
    first, *_, last = (float(line.split()[-1]) for line in said.splitlines() if ": loss" in line)
    assert "Added 2 block(s)" in said and last < first
