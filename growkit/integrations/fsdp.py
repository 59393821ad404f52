"""FSDP2's `fully_shard`: read how a model is sharded, take that off, and put it on again.

torch has no public way to do the first two, so this file knows FSDP's private names.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.errors import RequestError

# What the `set_...` methods of a sharded module change, as far as this release of torch has it.
_SETTINGS = """
    reduce_grads all_reduce_grads reshard_after_backward gradient_divide_factor force_sum_reduction_for_comms
    reduce_scatter_unused_params reduce_scatter_max_input_buffers unshard_async_op unshard_in_backward
    _all_reduce_hook _all_reduce_hook_stream _all_gather_comm _reduce_scatter_comm
""".split()  # noqa: SIM905
_PREFETCHES = ("_states_to_forward_prefetch", "_states_to_backward_prefetch")
VIA_CHECKPOINT = "save it with torch.distributed.checkpoint, and run `growkit expand` on that folder"


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None and isinstance(
        module, fsdp.FSDPModule
    )


def is_sharded(tensor: Any) -> bool:
    return (package := sys.modules.get("torch.distributed.tensor")) is not None and isinstance(
        tensor, package.DTensor
    )


def gathered(tensor: Any) -> torch.Tensor:
    """The whole value of a tensor. If it is sharded, all ranks have to ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def sharded_like(values: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of `values`, which every rank has, in memory of its own."""
    package = sys.modules["torch.distributed.tensor"]
    return package.distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None).clone()


def reshard(model: nn.Module) -> None:
    """A forward pass may have left gathered copies in the place of the parameters."""
    for module in filter(is_unit, model.modules()):
        module.reshard()  # type: ignore[operator]


class Unit(NamedTuple):
    """One call of `fully_shard`."""

    paths: tuple[str, ...]
    options: dict[str, Any]
    settings: dict[str, Any]
    # The units that it prefetches, by their first paths.
    prefetches: dict[str, list[str]]


def _group_of(state: Any) -> Any:
    """None for a unit whose parameters all belong to inner ones."""
    return next(iter(getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def units_of(model: nn.Module) -> list[Unit]:
    """The calls that sharded the model. Refuses what can't be sharded again in the same way."""
    paths = {module: path for path, module in model.named_modules()}
    states = list(dict.fromkeys(module._get_fsdp_state() for module in paths if is_unit(module)))
    groups = [group for group in map(_group_of, states) if group]
    mesh = groups[0].mesh_info.mesh if groups else None
    parameters: list[Any] = list(model.parameters())
    if states[0]._is_root is False or not groups:
        raise RequestError("this is a part of a model that FSDP has sharded; pass the whole model")
    if not all(map(is_sharded, parameters)):
        raise RequestError(f"fully_shard has left some of the model's parameters out; {VIA_CHECKPOINT}")
    if any(parameter.device_mesh != mesh for parameter in parameters):
        raise RequestError(f"the model is tensor-parallel, or sharded over several meshes; {VIA_CHECKPOINT}")
    if any(type(group.offload_policy).__name__ != "OffloadPolicy" for group in groups):
        raise RequestError(f"FSDP has offloaded the model's weights; {VIA_CHECKPOINT}")
    return [
        Unit(
            tuple(paths[module] for module in state._modules),
            {"mesh": mesh, "mp_policy": state._mp_policy, "reshard_after_forward": _resharding(state)},
            {name: value for name, value in vars(_group_of(state) or state).items() if name in _SETTINGS},
            {name: [paths[other._modules[0]] for other in getattr(state, name)] for name in _PREFETCHES},
        )
        for state in states
    ]


def _resharding(state: Any) -> bool | int | None:
    if state._auto_reshard_after_forward or not (group := _group_of(state)):
        return None
    size = group.post_forward_mesh_info and group.post_forward_mesh_info.shard_mesh_size
    return size == group.mesh_info.shard_mesh_size or size or False


def take_off(model: nn.Module) -> Callable[[], None]:
    """Remove FSDP's classes, hooks and state, and return a function that puts them and the tensors back."""
    from torch.distributed._composable import contract
    from torch.distributed._composable_state import _module_state_mapping as registered

    constants = sys.modules[contract.__module__]
    keys = constants.STATE_KEY, constants.REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"
    kinds = {module: type(module) for module in model.modules() if is_unit(module)}
    states = {module: registered.pop(module) for module in kinds}
    saved: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
    for module in model.modules():
        hooks = [
            value
            for name, value in vars(module).items()
            if name.endswith("_hooks") and isinstance(value, dict)
        ]
        saved += [(each, dict(each)) for each in (vars(module), module._parameters, module._buffers, *hooks)]
        for each in hooks:
            for key in [key for key, hook in each.items() if _is_fsdps(hook)]:
                del each[key]
        for key in keys:
            vars(module).pop(key, None)
    for module, kind in kinds.items():
        module.__class__ = kind.__bases__[-1]

    def put_back() -> None:
        for each, items in saved:
            each.clear()
            each.update(items)
        for module, kind in kinds.items():
            module.__class__ = kind
        registered.update(states)

    return put_back


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def put_on(model: nn.Module, units: Sequence[Unit], placements: Mapping[nn.Parameter, Any]) -> None:
    """Shard the model. `placements` has each parameter's Shard, or None for the usual one."""
    from torch.distributed.fsdp import fully_shard

    # Only along the first axis can the shards be of unequal sizes.
    count = units[0].options["mesh"].shape[-1]
    unusual = {
        p: shard for p, shard in placements.items() if shard and shard.dim and not p.shape[shard.dim] % count
    }
    placing = unusual.get if unusual else None
    states = {}
    # Inner units go first.
    for unit in sorted(units, key=lambda unit: -len(unit.paths[0])):
        modules: Any = [model.get_submodule(path) for path in unit.paths]
        fully_shard(modules if len(modules) > 1 else modules[0], **unit.options, shard_placement_fn=placing)
        states[unit.paths[0]] = state = modules[0]._get_fsdp_state()
        vars(_group_of(state) or state).update(unit.settings)
    for unit in units:
        for name, paths in unit.prefetches.items():
            setattr(states[unit.paths[0]], name, [states[path] for path in paths])
