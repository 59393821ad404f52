"""Find the blocks that can be repeated, and choose the places for new ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import nn

from growkit.couple.coupler import couple
from growkit.couple.values import Coupling
from growkit.errors import NothingToGrowError, RequestError, some
from growkit.plan.identity import Identity, branch_of, identity_of
from growkit.plan.patterns import matching
from growkit.torch_private import children_of
from growkit.trace.attributes import join
from growkit.trace.graph import Trace

PLACES = ("even", "end", "stages")


@dataclass(frozen=True, eq=False)
class Block:
    path: str
    # Its list, and its place there.
    parent: str
    position: int
    module: nn.Module
    shape: tuple[int, ...]
    # None if no constants make it the identity.
    identity: Identity | None
    # The modules that the model calls: the block itself, unless it is a container.
    parts: tuple[str, ...] = ()

    @property
    def form(self) -> tuple[object, ...]:
        shapes = ((name, parameter.shape) for name, parameter in self.module.named_parameters())
        return (self.parent, type(self.module), *shapes)


def block_lists(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, list[nn.Module]]:
    """Containers with neighbours of one class, or a single child, that have layers inside."""
    lists = {}
    for path, module in modules:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            children = list(children_of(module).values())
            if len(set(map(id, children))) == len(children) and any(
                _is_block(children, i) for i in range(len(children))
            ):
                lists[path] = children
    return lists


def _is_block(children: list[nn.Module], position: int) -> bool:
    neighbours = [*children[max(position - 1, 0) : position], *children[position + 1 : position + 2]]
    child = children[position]
    is_repeated = not neighbours or any(type(neighbour) is type(child) for neighbour in neighbours)
    return is_repeated and bool(children_of(child)) and any(True for _ in child.parameters())


def _called_parts(trace: Trace, path: str, module: nn.Module) -> list[str]:
    """A block may be a container whose parts the model calls, as in `for attention, mlp in self.layers`."""
    if path in trace.calls:
        return [path] if trace.calls[path][0].outputs else []
    children = children_of(module).items() if isinstance(module, nn.ModuleList | nn.ModuleDict) else ()
    return [part for name, child in children for part in _called_parts(trace, join(path, name), child)]


def _shape_keeping(trace: Trace, coupling: Coupling) -> Iterator[tuple[int, Block]]:
    modules = dict(trace.modules)
    for parent, children in block_lists(trace.modules).items():
        searches = [identity_of, branch_of][: 1 + isinstance(modules[parent], nn.ModuleList)]
        for position, name in enumerate(children_of(modules[parent])):
            path, results = join(parent, name), []
            identities: list[Identity] = []
            parts = _called_parts(trace, path, children[position]) if _is_block(children, position) else []
            for part in parts:
                inputs, (output, *_), _ = trace.calls[part][0]
                sources = [coupling.values[n] for n in inputs if n.meta["shape"] == output.meta["shape"]]
                results += [result := coupling.values[output]] * bool(sources)
                found = (search(coupling, part, source, result) for search in searches for source in sources)
                identities += islice(filter(None, found), 1)
            if results:
                constants = {key: value for each in identities for key, value in each.constants.items()}
                identity = Identity(constants, identities[-1].last_norm) if identities else None
                shape = tuple(results[-1].shape)
                block = Block(path, parent, position, children[position], shape, identity, tuple(parts))
                yield results[-1].order, block


def find_blocks(trace: Trace, only: Sequence[str], skip: Sequence[str], is_exact: bool = True) -> list[Block]:
    """Find the blocks that a new block may be a copy of, in the order in which they run."""
    found = [block for _, block in sorted(_shape_keeping(trace, couple(trace)), key=lambda item: item[0])]
    if not found:
        raise NothingToGrowError(
            "the model has no block list: a ModuleList or Sequential of like modules that keep a shape; "
            'keep its blocks in one of those, widen it, or add single layers with strategy="depth"'
        )
    residual = [block for block in found if block.identity]
    if is_exact and not residual:
        raise NothingToGrowError(
            f"no weights make a copy of {some([block.path for block in found], 2)} return its input and "
            "still learn: that takes a residual sum whose branch does not end in a ReLU; "
            'init="copy" stacks blocks without keeping the function'
        )
    blocks = _at_one_level(residual or found)
    # A first block often has something that the others share, such as a table of position biases.
    last = {(block.parent, type(block.module), block.shape): block.form for block in blocks}
    blocks = [block for block in blocks if block.form in last.values()]
    paths = [block.path for block in found]
    skipped, chosen = matching(skip, paths), matching(only, paths)
    if not (blocks := [b for b in blocks if b.path not in skipped and (not chosen or b.path in chosen)]):
        raise NothingToGrowError("no block is left to repeat; change only= or skip=")
    return blocks


def _at_one_level(blocks: list[Block]) -> list[Block]:
    """A stage has blocks inside it; a block that is repeated may have its two halves."""
    counts, dropped = Counter(block.parent for block in blocks), set()
    for outer in blocks:
        inside = [block.path for block in blocks if block.path.startswith(f"{outer.path}.")]
        dropped |= (
            set(inside)
            if counts[outer.parent] > 1 and len(inside) <= 2
            else {outer.path}
            if inside
            else set()
        )
    return [block for block in blocks if block.path not in dropped]


def choose_places(blocks: list[Block], count: int | None, where: Sequence[str]) -> dict[Block, int]:
    """How many new blocks come after each."""
    count = count or len(where)
    if where == ("end",):
        return {blocks[-1]: count}
    if where == ("stages",):
        return dict.fromkeys({block.parent: block for block in blocks}.values(), count)
    if where != ("even",):
        by_path = {block.path: block for block in blocks}
        if unknown := [name for name in where if name not in by_path]:
            raise RequestError(
                f"where is {', '.join(PLACES)}, or blocks to insert after; {unknown[0]!r} is none of them. "
                f"The blocks that can be repeated are {some(list(by_path), 6)}"
            )
        if count < len(where):
            raise RequestError(
                f"{count} new block(s) can't go to {len(where)} places; add more, or name fewer"
            )
        blocks = [by_path[name] for name in where]
    return Counter(blocks[math.ceil((number + 1) * len(blocks) / count) - 1] for number in range(count))


def choose_sources(blocks: list[Block], places: dict[Block, int], is_exact: bool) -> dict[Block, list[Block]]:
    """The blocks to copy after each place: as many as are needed of the like ones that end there."""
    alike: dict[object, list[Block]] = defaultdict(list)
    sources = {}
    for block in blocks:
        alike[block.form].append(block)
        if block in places:
            # The gain of a post-norm block's last norm has to move to the last of its copies.
            run = [block] if is_exact and block.identity and block.identity.last_norm else alike[block.form]
            sources[block] = [run[index % len(run)] for index in range(-places[block], 0)]
    return sources
