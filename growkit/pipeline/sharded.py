"""Grow a model under FSDP2's `fully_shard`, on all ranks at once.

For a while the model is a plain one whose weights are gathered only while an operation uses them. Every rank
takes that through the usual pipeline, and then keeps its own shard of each result.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from growkit.apply.optimizer import carry_optimizer, state_tables
from growkit.errors import RequestError
from growkit.integrations import fsdp
from growkit.integrations.lockstep import Lockstep
from growkit.integrations.wrappers import unwrap
from growkit.pipeline.analysis import core_of
from growkit.pipeline.commit import commit
from growkit.pipeline.growth import Growth, prepare
from growkit.plan.change import Change, origin_by, renamed_by
from growkit.steps import Step
from growkit.trace import lazy
from growkit.trace.example import Examples
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.restore import restoring
from growkit.trace.tensors import swap_tensors


def is_fully_sharded(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(fsdp.is_unit, model.modules()))


class _Unsharded:
    """A sharded model as a plain one, until it is `put_back` or sharded anew."""

    def __init__(self, model: nn.Module) -> None:
        fsdp.reshard(model)
        self.model, self.units = model, fsdp.units_of(model)
        self.ranks = Lockstep(self.units[0].options["mesh"])
        self.parameters = dict(model.named_parameters())
        # The last axis of a mesh is the one that shards.
        self.placements = {n: p.placements[-1] for n, p in self.parameters.items()}  # type: ignore[attr-defined]
        self.frozen = {name for name, parameter in self.parameters.items() if not parameter.requires_grad}
        self.put_back = fsdp.take_off(model)

    def lazily(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        return LazyTensor.of(
            tensor.shape, tensor.dtype, tensor.device, partial(_gather, self.ranks, name, tensor)
        )

    @contextmanager
    def alike(self, examples: Examples) -> Iterator[Examples]:
        """Give all ranks the same weights, buffers, examples and random state, so that they decide alike."""
        device = self.parameters[next(iter(self.placements))].device
        with self.ranks.together(), torch.random.fork_rng([device] * (device.type == "cuda")):
            torch.default_generator.manual_seed(0)
            buffers = dict(self.model.named_buffers())
            self.ranks.meet(
                repr([(name, tensor.shape) for name, tensor in (self.parameters | buffers).items()])
            )
            first = self.ranks.first_ranks({name: buffer.cpu() for name, buffer in buffers.items()})
            tensors = {name: first[name].to(buffer.device) for name, buffer in buffers.items()}
            for name in self.placements:
                parameter = self.parameters[name]
                is_large = parameter.numel() >= lazy.LARGE
                whole = self.lazily(name, parameter)
                tensors[name] = whole if is_large else nn.Parameter(whole.load(), parameter.requires_grad)
            swap_tensors(self.model, tensors)
            yield self.ranks.first_ranks(examples.map(torch.Tensor.cpu)).map(lambda tensor: tensor.to(device))


def _gather(ranks: Lockstep, name: str, tensor: torch.Tensor) -> torch.Tensor:
    ranks.meet(name)
    return fsdp.gathered(tensor).clone() if tensor.device_mesh.size() == 1 else fsdp.gathered(tensor)  # type: ignore[attr-defined]


@contextmanager
def as_plain(model: nn.Module, examples: Examples) -> Iterator[tuple[nn.Module, Examples]]:
    """Inside, the model is unwrapped and not sharded, and all ranks have the same examples.

    Nothing may change.
    """
    if not is_fully_sharded(model):
        yield core_of(model), examples
        return
    unsharded = _Unsharded(core := unwrap(model))
    try:
        with unsharded.alike(examples) as examples:
            yield core_of(core), examples
    finally:
        unsharded.put_back()


def grow_sharded(model: nn.Module, steps: Sequence[Step], examples: Examples, optimizer: Any) -> Growth:
    """Grow the model in place, and shard it and its optimizer's state as they were."""
    unsharded = _Unsharded(core := unwrap(model))
    try:
        with unsharded.alike(examples) as examples:
            growth = _proved(unsharded, steps, examples, optimizer)
    except BaseException:
        unsharded.put_back()
        raise
    _switch(optimizer, unsharded.parameters, core)
    for state in (state for table in state_tables(optimizer) for state in table.values()):
        state.update(
            {key: unsharded.lazily(key, value) for key, value in state.items() if fsdp.is_sharded(value)}
        )
    units, placements, frozen = unsharded.units, unsharded.placements, unsharded.frozen
    # From here on, an old shard lives only as long as a new tensor has yet to be made from it.
    del unsharded
    commit(core, growth, optimizer)
    _shard(core, optimizer, growth.changes, units, placements, frozen)
    return growth


def _proved(unsharded: _Unsharded, steps: Sequence[Step], examples: Examples, optimizer: Any) -> Growth:
    """Everything that may be refused, while the model can still be put back."""
    model = unsharded.model
    if any(step.needs_gradients for step in steps):
        raise RequestError(
            "this init needs a backward pass through the whole model; under FSDP, choose another"
        )
    for parameter, state in (item for table in state_tables(optimizer) for item in table.items()):
        if any(fsdp.is_sharded(value) and value.shape != parameter.shape for value in state.values()):
            raise RequestError(
                "under FSDP, growkit carries only state that has its parameter's shape; "
                f"{fsdp.VIA_CHECKPOINT}"
            )
    growth = prepare(model, steps, examples, inplace=True)
    growth.check(optimizer, unsharded.parameters)
    with restoring(model):
        for proof in growth.proofs:
            proof.install(model)
        growth.confirm(model)
    return growth


def _switch(optimizer: Any, old: dict[str, Any], model: nn.Module) -> None:
    """Have the optimizer hold the model's parameters in place of their namesakes."""
    if optimizer is not None:
        carry_optimizer(optimizer, old, dict(model.named_parameters()), Change())


def _grown_units(model: nn.Module, changes: Sequence[Change], units: list[fsdp.Unit]) -> list[fsdp.Unit]:
    """The units under their new paths, and one for each copy of a unit."""
    moved = partial(renamed_by, changes)
    grown = [
        unit._replace(
            paths=tuple(map(moved, unit.paths)),
            prefetches={name: list(map(moved, paths)) for name, paths in unit.prefetches.items()},
        )
        for unit in units
    ]
    old, known = (
        {path: unit for unit in units for path in unit.paths},
        {p for unit in grown for p in unit.paths},
    )
    for path, _ in model.named_modules():
        if path not in known and (source := old.get(origin_by(changes, path))):
            grown.append(source._replace(paths=(path,), prefetches={}))
    return grown


@torch.no_grad()
def _shard(
    model: nn.Module,
    optimizer: Any,
    changes: Sequence[Change],
    units: list[fsdp.Unit],
    placements: dict[str, Any],
    frozen: set[str],
) -> None:
    """Shard the model without values, and then make its tensors one at a time."""
    tensors: dict[str, Any] = dict(model.named_parameters())
    frozen = {renamed_by(changes, name) for name in frozen}
    # A lazy tensor does not say whether it trains.
    trains = {
        n: n not in frozen if isinstance(t, LazyTensor) else t.requires_grad for n, t in tensors.items()
    }
    empty = {
        n: nn.Parameter(torch.empty(t.shape, dtype=t.dtype, device="meta"), trains[n])
        for n, t in tensors.items()
    }
    swap_tensors(model, empty)
    shards = {parameter: placements.get(origin_by(changes, name)) for name, parameter in empty.items()}
    fsdp.put_on(model, _grown_units(model, changes, units), shards)
    _switch(optimizer, tensors, model)
    gc.collect()
    tables = state_tables(optimizer)
    for name, parameter in model.named_parameters():
        shard = fsdp.sharded_like(values_of(tensors.pop(name)), parameter)
        torch.utils.swap_tensors(parameter, nn.Parameter(shard, trains[name]))
        for state in (table[parameter] for table in tables if parameter in table):
            for key in [
                key for key, value in state.items() if getattr(value, "shape", None) == parameter.shape
            ]:
                state[key] = fsdp.sharded_like(values_of(state[key]), parameter)
