import torch
import torch.nn.functional as F
from torch import nn

import growkit

torch.manual_seed(0)


def make_model():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


def make_task():
    centres, labels = 2 * torch.randn(4, 20), torch.randint(4, (100, 32))
    return [(centres[y] + torch.randn(32, 20), y) for y in labels]


def train(sparse, task):
    for x, y in task:
        loss = F.cross_entropy(sparse.model(x), y) + sparse.penalty()
        sparse.optimizer.zero_grad()
        loss.backward()
        sparse.optimizer.step()


tasks = [make_task() for _ in range(3)]
x = tasks[0][0][0]
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
sparse = growkit.SparseGrow(model, optimizer, density=0.2, ramp_steps=60)
for task in tasks:
    train(sparse, task)
    sparse.end_task(task)  # batches of the task, for BatchNorm's statistics
    sparse.expand(x, channels=2)  # optional
print(sparse.free())

train(sparse, tasks[0])
sparse.expand(x, channels=2)
train(sparse, tasks[0])
sparse.end_task()

pretrained = make_model()
tuning = growkit.SparseGrow(pretrained, torch.optim.AdamW(pretrained.parameters(), 1e-2))
tuning.preserve()  # every weight; or preserve(0.7, skip="4") to prune first and leave the head free
tuning.expand(x, channels=16)  # only these channels will train
train(tuning, tasks[0])

sparse.save("state.safetensors")

fresh = make_model()  # at its original size
again = growkit.SparseGrow(fresh, torch.optim.SGD(fresh.parameters(), lr=0.02), density=0.2, ramp_steps=60)
again.load("state.safetensors")

plain = growkit.load("state.safetensors", model=make_model())  # the same file is a model too

model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
routed = growkit.RoutedSparseGrow(model, optimizer, density=0.3, ramp_steps=60, router_rank=2)
for task in tasks:
    train(routed, task)
    routed.end_task(task)  # batches of (inputs, labels), for the router's statistics
    routed.auto_expand(x, max_parameters=50_000)

predictor = routed.export()
growkit.save(predictor, "routed.safetensors")
predictor = growkit.load("routed.safetensors", model=make_model())
print(predictor(x).argmax(1), predictor.route(x))

model = make_model()
projected = growkit.ProjectedSparseGrow(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
for task in tasks:
    train(projected, task)
    projected.end_task(task)  # batches, for the subspaces
    projected.auto_expand(x)
