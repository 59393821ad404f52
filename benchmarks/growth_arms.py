"""The ways to spend a budget of FLOPs on a task's full model.

Each arm yields, before every step, the model, its optimizer and the FLOPs that the step will take. `early`
is the share of the budget that goes to smaller models.
"""

import math
from functools import partial
from itertools import pairwise, repeat

import torch
from torch import nn

import growkit
from growkit.plan.stages import STAGES


def _steps(task, model, optimizer, budget):
    cost = task.flops(model)
    return repeat((model, optimizer, cost), round(budget / cost))


def scratch(task, budget, early=None, share=1):
    model = task.build(task.width, math.ceil(share * task.depth))
    yield from _steps(task, model, task.optimizer(model), budget)


def _grown_once(is_narrow, grow, task, budget, early):
    model = task.build(*(task.width // 2, task.depth) if is_narrow else (task.width, task.least_depth))
    optimizer = task.optimizer(model)
    yield from _steps(task, model, optimizer, early * budget)
    model, optimizer = grow(task, model, optimizer)
    full = task.build(task.width, task.depth)
    assert [p.shape for p in model.parameters()] == [p.shape for p in full.parameters()]
    yield from _steps(task, model, optimizer, (1 - early) * budget)


def _expand(task, model, optimizer, **options):
    return growkit.expand(model, task.example(), ratio=2, optimizer=optimizer, **options), optimizer


def _deepen(task, model, optimizer, **options):
    blocks = task.depth - task.least_depth
    deep = growkit.deepen(model, task.example(), blocks, where="stages", optimizer=optimizer, **options)
    return deep, optimizer


def _stack(task, model, optimizer):
    """G_stack (Du et al. 2024): plain copies, and a new optimizer."""
    deep, _ = _deepen(task, model, None, init="copy")
    return deep, task.optimizer(deep)


def hyperclone(model, wide):
    """HyperCloning (Samragh et al. 2024): two copies of each channel, with noise that cancels."""
    state = {}
    for (name, old), new in zip(model.state_dict().items(), wide.state_dict().values(), strict=True):
        if old.ndim > 1 and old.shape[1] < new.shape[1]:
            is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            old = old.repeat(len(new) // len(old), *[1] * (old.ndim - 1))
            noise = torch.randn_like(old) * old.std() * 0.1
            old = torch.cat([old, old] if is_table else [old / 2 + noise, old / 2 - noise], 1)
        state[name] = old if old.shape == new.shape else torch.cat([old, old])
    if getattr(getattr(wide, "config", None), "tie_word_embeddings", False):
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
        state["model.norm.weight"] /= 2
    wide.load_state_dict(state)
    return wide


def _clone(task, model, optimizer):
    wide = hyperclone(model, task.build(task.width, task.depth))
    return wide, task.optimizer(wide)


def schedule(task, budget, early):
    """The default stages, stretched so that those before the last take `early` of the budget."""
    probe = growkit.GrowthSchedule(spare := task.build(task.width, task.depth), task.example(), 1000)
    costs = [probe.begin_step(round(1000 * time)) or task.flops(spare) for time in STAGES]
    lengths = [later - time for time, later in pairwise(STAGES)]
    stretch = early * budget / sum(length * cost for length, cost in zip(lengths, costs, strict=False))
    starts = [round(stretch * time) for time in STAGES]
    steps = starts[-1] + round((1 - early) * budget / costs[-1])
    stages = {start / steps: share for start, share in zip(starts, STAGES.values(), strict=True)}
    model = task.build(task.width, task.depth)
    optimizer, growth = (
        task.optimizer(model),
        growkit.GrowthSchedule(model, task.example(), steps, stages=stages),
    )
    for step in range(steps):
        growth.begin_step(step, optimizer)
        yield model, optimizer, costs[sum(step >= start for start in starts) - 1]


ARMS = {
    "scratch": scratch,
    # It ends with another model, and shows whether the budget needs the full one at all.
    "half": partial(scratch, share=0.5),
    "schedule": schedule,
    "expand": partial(_grown_once, True, _expand),
    "deepen": partial(_grown_once, False, _deepen),
    "stacking": partial(_grown_once, False, _stack),
    "hypercloning": partial(_grown_once, True, _clone),
    "net2net": partial(_grown_once, True, partial(_expand, init="split")),
}
