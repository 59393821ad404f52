"""Layers of a block that no path ran, such as an expert that got no token. A copy must silence them too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from growkit.torch_private import children_of
from growkit.trace.attributes import ancestors
from growkit.trace.code import has_users_code, words_of
from growkit.trace.graph import Trace
from growkit.trace.paths import PathKind

if TYPE_CHECKING:
    from growkit.plan.blocks import Block


def _idle(trace: Trace) -> set[str]:
    """The parameters that no path through the model uses."""
    paths = (each for each in trace.paths if each.path.kind is not PathKind.LAYER)
    return set(trace.parameters).difference(*(each.reached for each in paths))


def _counterparts(block: "Block") -> dict[str, Any]:
    """Give each parameter a key that it shares with its counterparts in like blocks and in like experts."""
    keys = {}
    for name, parameter in block.module.named_parameters():
        owner, parts = block.module, []
        for part in name.split(".")[:-1]:
            members = children_of(owner)
            are_alike = len(set(map(type, members.values()))) == 1
            parts.append("*" if isinstance(owner, nn.ModuleList | nn.ModuleDict) and are_alike else part)
            owner = members[part]
        keys[f"{block.path}.{name}"] = (block.form, *parts, name.rpartition(".")[2], parameter.shape)
    return keys


def silence_idle_layers(trace: Trace, blocks: Sequence["Block"]) -> None:
    """Add to each block's constants those that the counterparts of its idle parameters have."""
    idle = _idle(trace)
    known = [(block.identity.constants, _counterparts(block)) for block in blocks if idle and block.identity]
    values = {keys[name]: own[name] for own, keys in known for name in own if name in keys}
    for own, keys in known:
        own.update((name, values[key]) for name, key in keys.items() if name in idle and key in values)


def unseen_layers(trace: Trace, blocks: Sequence["Block"]) -> dict["Block", str]:
    """Name, for each block that has one, a layer that its code mentions and that never ran in any like block.

    What a copy would add through that layer is unknown. Libraries keep layers that a config has switched
    off, so in their code only one counts that could write to the block's result.
    """
    idle, modules = _idle(trace), dict(trace.modules)
    unreached = {each.layer for each in trace.unreached}
    keys = {block: _counterparts(block) for block in blocks if idle}
    ran = {key for own in keys.values() for name, key in own.items() if name not in idle}
    running = {path for name in set(trace.parameters) - idle for path in ancestors(name)}
    found = {}
    for block, own in keys.items():
        for name, (*_, shape) in ((name, key) for name, key in own.items() if key not in ran):
            lineage = [*ancestors(name), name]
            callers = [path for path in lineage[:-1] if path in running or not path]
            child = lineage[len(callers)].rpartition(".")[2]
            # A member of a container is mentioned by the container's name.
            while isinstance(modules[callers[-1]], nn.ModuleList | nn.ModuleDict) and callers[1:]:
                child = callers.pop().rpartition(".")[2]
            caller = modules[callers[-1]]
            may_matter = has_users_code(caller) or (len(shape) > 1 and shape[0] in block.shape[1:])
            layer = next((path for path in lineage if path in unreached), None)
            if layer and may_matter and child in words_of(caller):
                found[block] = layer
    return found
