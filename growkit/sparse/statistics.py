"""BatchNorm under SparseGrow: statistics that fit the pruned weights, and safe steps once they are frozen."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.sparse.batches import Batch
from growkit.torch_private import foreach, remove_forward_hooks
from growkit.trace.example import Example
from growkit.trace.restore import restoring

# Statistics are estimated on at most this many samples, in batches of this size.
_SAMPLES, _BATCH = 1024, 128
# With its momentum, a step under frozen statistics moves the weights by at most this share of their norm.
_TRUST_RATIO = 0.03


def _use_running_statistics(module: nn.Module, args: Any) -> None:
    """A forward hook. Pickled models refer to it by this name."""
    module.training = False


def is_tracking_norm(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False) is True


def tracking_norms(model: nn.Module) -> list[Any]:
    return list(filter(is_tracking_norm, model.modules()))


def use_running_statistics(norm: nn.Module, always: bool, training: bool = True) -> None:
    """Make a norm train as it predicts, whatever `model.train()` says; or else return it to `training`."""
    if remove_forward_hooks(norm, (_use_running_statistics,)):
        norm.training = training
    if always:
        norm.register_forward_pre_hook(_use_running_statistics)


def keep_statistics(model: nn.Module, always: bool) -> None:
    for norm in tracking_norms(model):
        use_running_statistics(norm, always, model.training)


def _shuffled(batches: Iterable[Example]) -> Iterator[Example]:
    """A random sample in mixed batches: those of a loader sorted by class have too little variance.

    Batches of other shapes than the first can't be mixed with it, and pass as they are.
    """
    generator, keys = torch.Generator().manual_seed(0), torch.zeros(0)
    first, kept = None, list[torch.Tensor]()
    for inputs in batches:
        tensors = inputs.tensors()
        is_stacked = all(map(torch.is_tensor, (*inputs.args, *inputs.kwargs.values())))
        is_stacked = is_stacked and {t.shape[:1] for t in tensors} == {tensors[0].shape[:1]} != {()}
        if not is_stacked or (kept and [t.shape[1:] for t in kept] != [t.shape[1:] for t in tensors]):
            yield inputs
            continue
        keys, order = torch.cat([keys, torch.rand(len(tensors[0]), generator=generator)]).sort()
        joined = map(torch.cat, zip(kept, tensors, strict=True)) if kept else tensors
        first, keys, kept = first or inputs, keys[:_SAMPLES], [tensor[order[:_SAMPLES]] for tensor in joined]
    if first and len(keys) > 1:
        for parts in zip(*(tensor.tensor_split(-(-len(keys) // _BATCH)) for tensor in kept), strict=True):
            yield first.map(lambda _, each=iter(parts): next(each))  # type: ignore[misc]  # noqa: B008


def estimate_statistics(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Estimate the running statistics for the pruned weights. A norm that doesn't train keeps its own."""
    norms = [norm for norm in tracking_norms(model) if norm.weight is None or norm.weight.requires_grad]
    if not norms:
        return
    device = norms[0].running_mean.device
    with restoring(model):
        for count, inputs in enumerate(_shuffled(batch.inputs for batch in batches), 1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            inputs.map(lambda tensor: tensor.to(device)).call(model)
        estimates = [(norm.running_mean, norm.running_var) for norm in norms]
    for norm, (mean, variance) in zip(norms, estimates, strict=True):
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def reset_zero_variances(model: nn.Module) -> None:
    """Give each channel that has no variance, since it has no weights, the median variance of its norm.

    It would multiply the weights that it gets later by 1/√ε. Its input equals its mean, so its output stays.
    """
    for norm in tracking_norms(model):
        is_dead = norm.running_var < norm.eps / 100
        alive = norm.running_var[~is_dead]
        norm.running_var.masked_fill_(is_dead, float(alive.median()) if len(alive) else 1.0)


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(foreach("norm", tensors)).norm()


def bound_gradients(optimizer: Optimizer) -> None:
    """Scale the gradients so that a step moves the weights by a small share of their norm at most.

    Frozen norms don't undo a shift of a layer's output, which then grows from layer to layer, so a rate that
    suited the first task diverges on the second. Adam's steps are bounded as they are.
    """
    groups = [group for group in optimizer.param_groups if "betas" not in group]
    reaches, weights, gradients = [], [], []
    for group in groups:
        trained = [p for p in group["params"] if p.grad is not None and not p.grad.is_sparse]
        if trained:
            own = [p.grad for p in trained]
            reaches.append(_norm(own) * group["lr"] / (1 - group.get("momentum", 0)))
            weights += [p for p in trained if p.ndim > 1]
            gradients += own
    if weights:
        reach, loss_scale = torch.stack(reaches).norm(), getattr(optimizer, "grad_scale", None)
        allowed = _TRUST_RATIO * _norm(weights) * (1 if loss_scale is None else loss_scale)
        # Weights that are all zero, as a new head's, set no scale.
        factor = torch.where(allowed > 0, allowed / reach, 1).clamp(max=1).reshape(())
        foreach("mul_", gradients, factor)
