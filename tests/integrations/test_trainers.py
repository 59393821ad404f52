"""`GrowthSchedule` as a callback, and on two ranks."""

import pickle

import lightning
import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from schedule_support import IDS, Module, in_every_loop, in_lightning, in_trainer

import growkit

LAST = "model.layers.2.mlp.down_proj.weight"


def saved_weight(folder, step):
    if (file := folder / f"step={step}.ckpt").exists():
        return torch.load(file)["state_dict"][f"model.{LAST}"]
    return load_file(folder / f"checkpoint-{step}" / "model.safetensors")[LAST]


@pytest.mark.parametrize("run", [in_trainer, in_lightning])
def test_a_trainer_grows_on_time_and_resumes_to_the_same_weights(run, tmp_path):
    whole = run(tmp_path / "whole").state_dict()
    assert [bool(saved_weight(tmp_path / "whole", step).any()) for step in (10, 11)] == [False, True]
    for step in (9, 10, 11, 12):
        resumed = run(tmp_path / f"from-{step}", resume=step).state_dict()
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_two_ranks_stay_alike_in_every_loop(tmp_path):
    first, second = on_ranks(2, in_every_loop, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(first) == 3 and all(state[LAST].any() for state in first)


def scheduled(steps=None, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    module, trainer = Module(), lightning.Trainer(accelerator="cpu", **quiet, **options)
    growkit.GrowthSchedule(module.model, IDS, steps).attach(trainer)
    return module, trainer


def has_joined(module):
    return [bool(layer.mlp.down_proj.weight.any()) for layer in module.model.model.layers]


@pytest.mark.filterwarnings("ignore")
def test_a_pickled_trainer_counts_the_steps_of_a_planned_accumulation():
    accumulation = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 1, 1: 2, 2: 8})
    module, trainer = pickle.loads(pickle.dumps(scheduled(max_epochs=4, callbacks=[accumulation])))
    trainer.fit(module, torch.utils.data.DataLoader(IDS.repeat(4, 1)))
    assert trainer.callbacks[0].listener.schedule.steps == trainer.global_step == 14
    assert all(has_joined(module))


@pytest.mark.filterwarnings("ignore")
def test_after_a_run_that_stops_early_every_block_trains():
    module, trainer = scheduled(100, max_steps=2)
    trainer.fit(module, torch.utils.data.DataLoader(IDS))
    assert has_joined(module) == [False, False, False, True]
    module.train()(IDS).backward()
    assert all(layer.mlp.down_proj.weight.grad.any() for layer in module.model.model.layers)


@pytest.mark.filterwarnings("ignore")
def test_a_run_without_an_end_needs_the_steps():
    module, trainer = scheduled(max_epochs=-1)
    with pytest.raises(growkit.GrowkitError, match="no last step"):
        trainer.fit(module, torch.utils.data.DataLoader(IDS))
