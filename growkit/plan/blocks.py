"""Find the blocks that can be repeated, each with the values that make a copy of it return its input."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from growkit.couple.coupler import couple
from growkit.errors import NothingToGrowError, RequestError, some
from growkit.plan.block_lists import BlockList, find_lists
from growkit.plan.identity import Identity, IdentitySearch
from growkit.plan.idle_layers import silence_idle_layers
from growkit.plan.patterns import matching
from growkit.torch_private import children_of
from growkit.trace.attributes import ancestors, join
from growkit.trace.graph import ModuleCall, Trace
from growkit.trace.lazy import LazyTensor
from growkit.trace.paths import PathKind
from growkit.trace.tensors import named_tensors


@dataclass(frozen=True, eq=False)
class Block:
    # Its list, and its place there.
    home: BlockList
    position: int
    module: nn.Module
    shape: tuple[int, ...]
    # None if no constants make it the identity.
    identity: Identity | None
    # The modules that the model calls: the block itself, unless it is a container.
    parts: tuple[str, ...] = ()

    @property
    def parent(self) -> str:
        return self.home.path

    @property
    def path(self) -> str:
        return join(self.parent, self.home.names[self.position])

    @cached_property
    def form(self) -> tuple[object, ...]:
        """Blocks of one form are in one list, and have the same class and shapes."""
        shapes = ((name, parameter.shape) for name, parameter in self.module.named_parameters())
        return (self.parent, self.home.names[0], type(self.module), *shapes)


def find_blocks(
    trace: Trace,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    is_exact: bool = True,
    *,
    named: Sequence[str] = (),
    reads_weights: bool = False,
) -> list[Block]:
    """Find the blocks that a new block may be a copy of, in the order in which they run.

    Where lists lie inside each other, one level is chosen: that of `only` or of the `named` blocks, if any.
    With `reads_weights`, a branch that is zero already is silenced where it is zero.
    """
    found = _Finder(trace, reads_weights).blocks()
    if not found:
        raise NothingToGrowError(
            "the model has no block list: like modules that keep a shape, in a ModuleList, a Sequential, a "
            'ModuleDict or numbered attributes; widen it, or add single layers with expand(strategy="depth")'
        )
    residual = [block for block in found if block.identity]
    if is_exact and not residual:
        raise NothingToGrowError(
            f"no weights make a copy of {some([block.path for block in found], 2)} return its input and "
            "still learn: that takes a residual sum whose branch does not end in a ReLU; "
            'init="copy" stacks blocks without keeping the function'
        )
    paths = [block.path for block in found]
    skipped, chosen = matching(skip, paths), matching(only, paths)
    allowed = [b for b in (residual if is_exact else found) if b.path in chosen or not chosen]
    allowed = [b for b in allowed if b.identity] or allowed
    level = set(_at_one_level([block for block in allowed if block.home.is_container] or allowed))
    if not (blocks := [b for b in allowed if (b in level or b.path in named) and b.path not in skipped]):
        repeatable = [block.path for block in _at_one_level(residual or found)]
        raise NothingToGrowError(f"only= and skip= leave no block to repeat; there are {some(repeatable)}")
    for inner, outer in _nested({block.home for block in blocks if block.path in named}):
        raise RequestError(f"{inner.path} lies inside {outer.path}; deepen them one after the other")
    return blocks


def usual_blocks(blocks: list[Block]) -> list[Block]:
    """Leave out a block of a form of its own that is followed by others of its class.

    Such a first block often has something that the others share, such as a table of position biases.
    """
    counts = Counter(block.form for block in blocks)
    last = {(*block.form[:3], block.shape): block for block in blocks}
    return [b for b in blocks if counts[b.form] > 1 or last[*b.form[:3], b.shape] is b]


def _at_one_level(blocks: list[Block]) -> list[Block]:
    """Of nested blocks keep the inner ones, unless they are only the two halves of a repeated block."""
    counts, inside = Counter(block.parent for block in blocks), defaultdict(list)
    for block in blocks:
        for outer in ancestors(block.path):
            inside[outer].append(block.path)
    dropped: set[str] = set()
    for block in blocks:
        if inner := inside.get(block.path):
            dropped.update(inner if counts[block.parent] > 1 and len(inner) <= 2 else [block.path])
    blocks = [block for block in blocks if block.path not in dropped]
    # New blocks in a list would rename the lists inside its other members, so only the longer grows.
    sizes = Counter(block.home for block in blocks)
    shorter = {min(pair, key=sizes.__getitem__) for pair in _nested(sizes)}
    return [block for block in blocks if block.home not in shorter]


def _nested(lists: Collection[BlockList]) -> list[tuple[BlockList, BlockList]]:
    """The pairs of a list and another, in one of whose members it lies."""
    members = {join(home.path, name): home for home in lists for name in home.names}
    return [
        (home, members[path])
        for home in lists
        for path in (*ancestors(home.path), home.path)
        if path in members
    ]


class _Finder:
    def __init__(self, trace: Trace, reads_weights: bool) -> None:
        self.reads_weights = reads_weights
        self.trace, self.coupling, self.modules = trace, couple(trace), dict(trace.modules)
        self.first_names = {id(tensor): name for name, tensor in named_tensors(self.modules[""]).items()}

    def blocks(self) -> list[Block]:
        """The members of lists that the model calls and that keep a shape."""
        ordered = []
        for home, members in find_lists(self.trace.modules):
            for position, module in members.items():
                ordered += self._block(home, position, module)
        blocks = [block for _, block in sorted(ordered, key=lambda item: item[0])]
        silence_idle_layers(self.trace, blocks)
        return blocks

    def _calls(self, path: str) -> list[ModuleCall]:
        """Its calls, other than those that only the search for unreached layers made."""
        calls = (call for call in self.trace.calls.get(path, ()) if call.outputs)
        return [
            c for c in calls if self.trace.paths[c.outputs[0].meta["path"]].path.kind is not PathKind.LAYER
        ]

    def _parts(self, path: str, module: nn.Module) -> list[str]:
        """A block may be a container whose parts the model calls, as in `for attention, mlp in layers`."""
        if path in self.trace.calls:
            return [path] if self._calls(path) else []
        children = children_of(module).items() if isinstance(module, nn.ModuleList | nn.ModuleDict) else ()
        return [part for name, child in children for part in self._parts(join(path, name), child)]

    def _block(self, home: BlockList, position: int, module: nn.Module) -> list[tuple[int, Block]]:
        """The block with the time at which it runs, unless none of its results has an input's shape."""
        path, values = join(home.path, home.names[position]), self.coupling.values
        tensors = {join(path, name): tensor for name, tensor in named_tensors(module).items()}
        aliases = {self.first_names[id(tensor)]: name for name, tensor in tensors.items()}
        search = IdentitySearch(
            self.coupling,
            self.modules,
            aliases,
            lambda name, v: self.reads_weights and _holds(tensors[name], v),
        )
        parts, kept = self._parts(path, module), []
        for call in (call for part in parts for call in self._calls(part)):
            inputs = [values[node] for node in (*call.inputs, *call.keywords)]
            results = [values[node] for node in call.outputs]
            shapes = [value.shape for value in inputs]
            if results[0].shape in shapes:
                kept.append(results[0])
                search.add_call(inputs, results, not isinstance(self.modules[home.path], nn.Sequential))
        if not kept:
            return []
        identity = search.found if search.found.constants else None
        return [(kept[0].order, Block(home, position, module, tuple(kept[0].shape), identity, tuple(parts)))]


def _holds(tensor: torch.Tensor, value: float) -> bool:
    """Whether a tensor is filled with the value. A lazy one is not read to find out."""
    if isinstance(tensor, LazyTensor) or not tensor.numel():
        return False
    return bool(tensor[(0,) * tensor.ndim] == value and (tensor == value).all())
