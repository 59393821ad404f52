"""Checks of a growth that don't rely on growkit's own verification. The tests use them too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import growkit
from growkit.pipeline.history import history_of
from growkit.plan.resizing import AxisGrowth, Fill
from growkit.trace.containers import output_tensors
from growkit.trace.example import Example

STEPS = 3


@torch.no_grad()
def randomise(model: nn.Module, inputs: Any, seed: int = 0) -> nn.Module:
    """Make a new model resemble a trained one, so that nothing is exact merely because it is zero or one."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.numel() and parameter.min() == parameter.max():
            if sum(size > 1 for size in parameter.shape) > 1 and not parameter.any():
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif parameter.abs().max() < 0.01:
                parameter.uniform_(0.1, 0.4).mul_(torch.randn_like(parameter).sign())
            else:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.6, 1.4))

    def take_statistics(norm: Any, args: tuple[torch.Tensor]) -> None:
        values = args[0].movedim(1, 0).flatten(1)
        variance = values.var(1, correction=0)
        norm.running_mean.copy_(values.mean(1))
        # The floor keeps a channel with few samples from amplifying everything.
        norm.running_var.copy_(variance + 0.2 * values.square().mean() + 1e-4)

    norms = [m for m in model.modules() if "BatchNorm" in type(m).__name__ and hasattr(m, "running_var")]
    hooks = [
        norm.register_forward_pre_hook(take_statistics) for norm in norms if norm.running_var is not None
    ]
    is_batch = isinstance(inputs, torch.Tensor) and inputs.is_floating_point() and norms
    Example.of(torch.randn(6, *inputs.shape[1:]).to(inputs) if is_batch else inputs).run(model.eval())
    for hook in hooks:
        hook.remove()
    return model


@torch.no_grad()
def output_difference(old: nn.Module, new: nn.Module, inputs: Any) -> float:
    """The largest difference between the two models' outputs, relative to the largest output."""
    worst = 0.0
    for a, b in zip(*(Example.of(inputs).run(model) for model in (old, new)), strict=True):
        assert a.shape == b.shape, f"an output went from {a.shape} to {b.shape}"
        if a.numel():
            error = (a.double() - b.double()).abs().max().nan_to_num(torch.inf)
            worst = max(worst, (error / a.double().abs().max().clamp(min=1e-30)).item())
    return worst


def dead_channels(model: nn.Module, inputs: Any, train_modules: Sequence[str] = ()) -> list[str]:
    """Train the grown model for three steps, and list where new channels got no gradient or stayed equal."""
    step = history_of(model).plans[-1].change  # type: ignore[union-attr]
    weights = {
        n: p for n, p in model.named_parameters() if n in step.tensors and p.ndim > 1 and p.requires_grad
    }
    reached = {(name, axis.axis): torch.tensor(False) for name in weights for axis in step.tensors[name].axes}
    model.eval()
    for path in train_modules:
        model.get_submodule(path).training = True
    torch.manual_seed(0)
    for number in range(STEPS):
        example = Example.of(inputs).fresh() if number == 1 else Example.of(inputs)
        outputs = [t for t in output_tensors(example.cloned().call(model)) if t.requires_grad]
        model.zero_grad()
        sum((tensor * torch.randn_like(tensor)).sum() for tensor in outputs).backward()  # type: ignore[union-attr]
        for name, axis in reached:
            if (gradient := weights[name].grad) is not None:
                reached[name, axis] = reached[name, axis] | gradient.movedim(axis, 0).flatten(1).any(1).cpu()
        with torch.no_grad():
            # Adam's first steps, without its memory.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= parameter.grad.sign().mul_(1e-5 * 2**number)
    dead = []
    growths = {(group.before, group.after - group.before) for group in growkit.report(model).groups}
    for name, weight in weights.items():
        for axis in step.tensors[name].axes:
            new, alive = axis.new_positions(), reached[name, axis.axis]
            # A layer that this loss doesn't train at all says nothing about growth.
            if not alive.any():
                continue
            expected = _expected(axis, alive)
            if count := _count_dead(axis, ~alive & expected, growths):
                dead.append(f"{name} axis {axis.axis}: {count} of {len(new)} get no gradient")
            elif _has_twins(weight, axis, expected):
                dead.append(f"{name} axis {axis.axis}: new channels stay equal to others")
    model.zero_grad()
    return dead


def idle_parameters(model: nn.Module, inputs: Any) -> list[str]:
    """Train the added blocks for three steps, and list their weights that never got a gradient."""
    masks = growkit.new_entries(model)
    added = {name: p for name, p in model.named_parameters() if masks[name].all()}
    idle = {name for name, parameter in added.items() if parameter.ndim > 1}
    torch.manual_seed(0)
    for _ in range(STEPS):
        outputs = [
            t for t in output_tensors(Example.of(inputs).cloned().call(model.eval())) if t.requires_grad
        ]
        loss = torch.stack([(tensor * torch.randn_like(tensor)).sum() for tensor in outputs]).sum()
        gradients = torch.autograd.grad(loss, list(added.values()), materialize_grads=True)
        for (name, parameter), gradient in zip(added.items(), gradients, strict=True):
            idle -= {name} if gradient.any() else set()
            parameter.detach().sub_(gradient.sign(), alpha=1e-4)
        if not idle:
            break
    return sorted(idle)


def idle_blocks(model: nn.Module, paths: Sequence[str], examples: Sequence[Any]) -> list[str]:
    """List the blocks in which a real backward pass from the model's first output moves no weight."""
    model.zero_grad()
    torch.manual_seed(0)
    for example in examples if paths else ():
        output = next(output_tensors(Example.of(example).cloned().call(model)))
        (output * torch.randn_like(output)).sum().backward()
    blocks = {path: model.get_submodule(path).parameters() for path in paths}
    return [path for path, own in blocks.items() if not any(p.grad is not None and p.grad.any() for p in own)]


def _expected(axis: AxisGrowth, alive: torch.Tensor) -> torch.Tensor:
    """Every new channel should be alive, except for the copy of a dead one."""
    expected = torch.ones_like(alive)
    for run, _, start in axis.placed():
        if run.fill in (Fill.COPY, Fill.SPLIT) and run.added:
            end = start + run.kept
            expected[end : end + run.added] = alive[end - run.span + torch.arange(run.added) % run.span]
    return expected


def _count_dead(axis: AxisGrowth, unreached: torch.Tensor, growths: set[tuple[int, int]]) -> int:
    """After a flatten a channel has a column for each position, and is alive if any of them is."""
    count = 0
    for run, _, start in axis.placed():
        fitting = [added for width, added in growths if added and run.span * added == run.added * width]
        channels = max((added for added in fitting if run.added % added == 0), default=run.added)
        if run.added:
            count += int(unreached[start + run.kept :][: run.added].view(channels, -1).all(1).sum())
    return count


def _has_twins(weight: nn.Parameter, axis: AxisGrowth, expected: torch.Tensor) -> bool:
    """Whether a new channel has the values of another in its run, and is about to move the same way."""
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    rows = [tensor.detach().movedim(axis.axis, 0).flatten(1) for tensor in (weight, gradient)]
    marks = torch.stack([(row * torch.randn_like(row[0])).sum(1) for row in rows], 1).cpu()
    for run, _, start in axis.placed():
        end = start + run.kept
        if run.added:
            _, kinds, counts = marks[end - run.span : end + run.added].unique(
                dim=0, return_inverse=True, return_counts=True
            )
            if ((counts[kinds[run.span :]] > 1) & expected[end : end + run.added]).any():
                return True
    return False
