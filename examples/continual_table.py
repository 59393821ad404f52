"""Learn the classes of a table two at a time, with an MLP of your own.

    python examples/continual_table.py TABLE.csv OUT

The table has a header, then numbers. Its last column is the class, from 0 on.
"""

import sys

import numpy
import torch
from torch import nn
from torch.utils.data import TensorDataset

from growkit import recipes

table, out = torch.from_numpy(numpy.loadtxt(sys.argv[1], delimiter=",", skiprows=1)), sys.argv[2]
x, y = table[:, :-1].float(), table[:, -1].long()
is_test = torch.arange(len(y)) % 5 == 0
x = (x - x[~is_test].mean()) / x[~is_test].std()
tasks = [
    [TensorDataset(x[rows], y[rows]) for rows in (~is_test & (y // 2 == task), is_test & (y // 2 == task))]
    for task in range(int(y.max()) // 2 + 1)
]


def make_model():
    layers = nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(128, int(y.max()) + 1))


for method in ("sgd", "sparsegrow-routed", "joint"):
    result = recipes.run(tasks, f"{out}/{method}", model=make_model, method=method, resume=True)
    print(f"{method}: {result['aac']:.3f}, or {result['task_incremental']['aac']:.3f} if the task is given")
