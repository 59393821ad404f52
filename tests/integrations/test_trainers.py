"""`GrowthSchedule` as a callback, and on two ranks."""

import subprocess
import sys

import pytest
import schedule_support
import torch
from safetensors.torch import load_file
from schedule_support import in_lightning, in_trainer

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
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run(
        [sys.executable, "-m", *launch, schedule_support.__file__, tmp_path], check=True, timeout=400
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(first) == 3 and all(state[LAST].any() for state in first)
