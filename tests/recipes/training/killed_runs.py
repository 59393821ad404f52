"""Run by test_resume.py: children that get SIGKILL at each fsync in turn, or just after growth."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
from growkit.recipes import run
from growkit.recipes.training.trainer import Trainer


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_write(number):
    calls = itertools.count()
    os.fsync = lambda _: next(calls) == number and die()


def die_after_growth():
    grow = Trainer._grow
    Trainer._grow = lambda *arguments: die(grow(*arguments))


def is_killed(out, sabotage):
    if not (child := os.fork()):
        sabotage()
        run(out=out, **settings)
        os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


root, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
torch.set_num_threads(1)
run(out=root / "unbroken", **settings)
assert is_killed(root / "killed-growth", die_after_growth)
for number in itertools.count():
    if not is_killed(root / f"killed-{number}", lambda number=number: die_in_write(number)):
        break
for folder in root.glob("killed-*"):
    run(out=folder, resume=True, **settings)
