"""Run by test_resume.py under torchrun: the trainer, and then a user's own loop."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from growkit.recipes.training import runs

import growkit
from growkit.models import MLP

root, cases = Path(sys.argv[1]), json.loads(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()


def keep(name, model, extras):
    torch.save({**model.state_dict(), **extras}, root / f"{name}-rank{rank}.pt")


class Watched(runs.Trainer):
    def run(self, progress):
        result = super().run(progress)
        keep(self.config.name, self.model, self.method.state()[0])
        return result


runs.Trainer = Watched
for settings in cases:
    runs.run(out=root / settings["name"], **settings)

torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(MLP(20, 4, 16))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
sparse = growkit.SparseGrow(model, optimizer, 0.01, threshold_mode="learned")
for _ in range(2):
    for _ in range(5):
        x, y = torch.randn(16, 20) * 5, torch.randint(4, (16,))
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(model(x), y) + sparse.penalty()).backward()
        optimizer.step()
    sparse.end_task()
    sparse.expand(x, 3)
keep("own-loop", model, sparse.state()[0])
dist.destroy_process_group()
