"""Find the tensors and attributes of a model that go with its vocabulary."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import fx, nn

from growkit.couple.coupler import couple
from growkit.couple.expressions import Expressions
from growkit.couple.layout import Layout, dims, resolve
from growkit.errors import Attempt, RequestError
from growkit.settings.names import guess_notes, name_of
from growkit.settings.rebuild import Rebuild, configs_in, rebuild
from growkit.trace.graph import Trace
from growkit.trace.sizes import Attribute, origin_of, plain
from growkit.trace.tensors import first_names

# For each operation that looks rows up: the places of the table and of the ids among its arguments.
_LOOKUPS = {"embedding": (1, 0), "embedding_bag": (1, 0), "getitem": (0, 1), "index_select": (0, 2)}
# What these make of token ids are positions, segments or constants.
_NOT_IDS = re.compile(r"cumsum|arange|.*_like|new_.*")
_OTHER_TABLE = re.compile(r"(^|[._])(pos|positions?|positional|wpe|type|segment|seg)([._]|$)")
_SIZE = re.compile(r"(.*_)?(n_?)?vocab(ulary)?(_size|_len)?|(n|num)_?(tokens?|words)")
_TOKEN_ID = re.compile(r".*token_(id|index)|padding_idx")
# Models pad their vocabulary by up to about a thousand rows. Far more than that are trained ones.
_MOST_PADDING, _MOST_PADDING_SHARE = 1024, 0.05


class Side(Enum):
    """Whether a tensor serves to read tokens, to score them, or both."""

    INPUT, OUTPUT, TIED = auto(), auto(), auto()


class Rows(NamedTuple):
    """The axis of a tensor that has an entry for each token."""

    axis: int
    size: int
    side: Side


class Vocabulary:
    """The part of a model that goes with a tokenizer of `count` ids, `base` of them not added later."""

    def __init__(self, model: nn.Module, trace: Trace, base: int, count: int) -> None:
        self.model, self.trace, self.count = model, trace, count
        self.coupling = couple(trace, open_outputs=True)
        self.expressions = Expressions(self.coupling)
        self.rebuilds = list(self._rebuilds())
        # The places of token ids among the tensors of the first example.
        self.inputs: list[int] = []
        tables = self._tables(base)
        sizes = {layout.size for layout in tables} or {count}
        # The fields of configs that give the tables their rows, and then the heads too.
        self.fields = self._fields_of(tables)
        heads = self._heads(sizes)
        self.fields = self._fields_of(tables | heads)
        self.layouts = tables | heads
        self.tensors = self._tensors(tables, heads)
        if not self.tensors:
            raise RequestError(
                f"the model has no embedding with rows for this tokenizer's {base:,} tokens; "
                "pass the model's own tokenizer, and an example with token ids"
            )
        rows = min(rows.size for rows in self.tensors.values())
        if rows - count > max(_MOST_PADDING, _MOST_PADDING_SHARE * rows):
            raise RequestError(
                f"the model has {rows:,} rows for tokens and the tokenizer {count:,} tokens, so new ones "
                "would take rows that may be trained; pass the model's own tokenizer"
            )

    def _rebuilds(self) -> Iterator[Rebuild]:
        for config in configs_in(self.trace.modules):
            if config.can_rebuild(self.model):
                with Attempt(f"building from {config.title}"):
                    yield rebuild(self.model, config)

    def _axes_of(self, layouts: set[Layout]) -> dict[str, int]:
        """The tensors that have one of the layouts, each with that axis."""
        return {
            name: axis
            for name, leaf in self.coupling.leaves.items()
            for axis, layout in enumerate(leaf.axes)
            if resolve(layout) in layouts
        }

    def _tables(self, base: int) -> set[Layout]:
        """The rows of the tables in which the tokenizer's ids are looked up."""
        found: dict[Layout, set[fx.Node]] = {}
        for node in self.trace.graph.nodes:
            places = _LOOKUPS.get(node.meta.get("operation", ""), ())
            if places and len(node.args) > max(places):
                table, ids = (node.args[place] for place in places)
                value = self.coupling.values.get(table) if isinstance(ids, fx.Node) else None
                if value and value.static and value.ndim and value.shape[0] >= base:
                    found.setdefault(resolve(value.axes[0]), set()).update(_inputs_behind(ids))
        found = {rows: inputs for rows, inputs in found.items() if inputs and self._axes_of({rows})}
        named = {r: i for r, i in found.items() if not all(map(_OTHER_TABLE.search, self._axes_of({r})))}
        found = named or found
        # A model may have a second vocabulary, with a tokenizer of its own.
        size = min((rows.size for rows in found), key=lambda size: abs(size - self.count), default=0)
        ids = {node for rows, inputs in found.items() if rows.size == size for node in inputs}
        self.inputs = [place for place, node in enumerate(self.trace.paths[0].inputs) if node in ids]
        # A second table that ends before the tokenizer does is only for some of the tokens.
        return {r for r, inputs in found.items() if inputs & ids and r.size >= min(size, self.count)}

    def _heads(self, sizes: set[int]) -> set[Layout]:
        """The outputs of the last layers that have one for each token."""
        writers = {port.value.node for port, _, _ in self.coupling.writers}
        bound = {
            name for built in self.rebuilds if built.config.binds and self.fields for name in built.shapes
        }
        heads = set()
        for port, leaf, axis in self.coupling.writers:
            layout, node = resolve(leaf.axes[axis]), port.value.node
            if layout.size in sizes and node and not self._is_read(node, writers):
                # A classifier may happen to have as many classes, and a library's config tells.
                stating = [
                    f
                    for f in self._fields_of({layout})
                    if f in self.fields or _SIZE.fullmatch(name_of(f.path))
                ]
                if stating or leaf.name not in bound:
                    heads.add(layout)
        return heads

    def _is_read(self, node: fx.Node, writers: set[Any]) -> bool:
        """Whether a further layer follows, other than through the choice of a token."""
        waiting, seen = [node], {node}
        while waiting:
            users = {u for u in waiting.pop().users if u not in seen and not _is_integer(u)}
            if users & writers:
                return True
            seen |= users
            waiting += users
        return False

    def _fields_of(self, layouts: set[Layout]) -> set[Attribute]:
        return {
            field
            for name, axis in self._axes_of(layouts).items()
            for built in self.rebuilds
            if name in built.shapes
            for field in self._fields_in(built.shapes[name][axis])[:1]
        }

    def _fields_in(self, size: Any) -> list[Attribute]:
        """The fields that a size is computed from, the largest first."""
        fields = [part for part in self.expressions.variables(origin_of(size)) if isinstance(part, Attribute)]
        return sorted(fields, key=lambda field: -self.expressions.value(field, {}))

    def _stated(self) -> Iterator[tuple[str, int, Any]]:
        """Each axis whose size a config computes from the vocabulary's, whether or not a path reaches it."""
        for built in self.rebuilds:
            for name, shape in built.shapes.items():
                for axis, size in enumerate(shape):
                    if self.fields.intersection(self._fields_in(size)):
                        yield name, axis, size

    def _tensors(self, tables: set[Layout], heads: set[Layout]) -> dict[str, Rows]:
        leaves, own = self.coupling.leaves, first_names(self.model)
        stated = {name: (axis, plain(size)) for name, axis, size in self._stated() if name in own}
        for name, (axis, size) in stated.items():
            if name in leaves and (layout := resolve(leaves[name].axes[axis])) not in tables:
                heads = heads | {layout} if layout.size == size else heads
        self.layouts |= heads
        found = {own[name]: Rows(axis, size, Side.OUTPUT) for name, (axis, size) in stated.items()}
        for name, axis in self._axes_of(self.layouts).items():
            layout = resolve(leaves[name].axes[axis])
            side = Side.OUTPUT if layout not in tables else Side.TIED if layout in heads else Side.INPUT
            found[name] = Rows(axis, layout.size, side)
        return found

    def named_ids(self) -> set[int]:
        """The ids that the model gives a meaning, such as the place of an image."""
        numbers = self.coupling.numbers.items()
        return {n for path, n in numbers if isinstance(n, int) and _TOKEN_ID.fullmatch(name_of(path))}

    def first_free_id(self, wanted: int) -> int:
        """Where `wanted` new ids can start: after any named padding row that is in their way."""
        rows = max(rows.size for rows in self.tensors.values())
        named = [number for number in self.named_ids() if self.count <= number < rows]
        first = self.count
        for number in sorted(named):
            first = number + 1 if number < first + wanted else first
        return first

    def grown(self, stop: int, notes: list[str]) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
        """Return the tensors' sizes and the changed attributes, with room for `stop` ids."""
        old, value = self.coupling.numbers, self.expressions.value
        growth = dict.fromkeys(self.fields, 0)
        for _, _, size in self._stated():
            for field in self.fields.intersection(self._fields_in(size)):
                growth[field] = max(growth[field], stop - plain(size))
        sizes = {name: max(rows.size, stop) for name, rows in self.tensors.items()}
        own = first_names(self.model)
        for name, _, size in self._stated():
            if name in own:
                sizes[own[name]] = max(sizes[own[name]], value(origin_of(size), growth))
        axes = {
            resolve(self.coupling.leaves[n].axes[a]): sizes[n] for n, a in self._axes_of(self.layouts).items()
        }
        new = {field.path: old[field.path] + amount for field, amount in growth.items()}
        for built in self.rebuilds:
            for path, number in built.numbers.items():
                if isinstance(number, int) and old.get(path) == plain(number) and self._fields_in(number):
                    new[path] = value(origin_of(number), growth)
        new = {path: number for path, number in sorted(new.items()) if number != old[path]} | self._in_code(
            axes
        )
        guessed = self._named({self.count: stop} | {rows.size: sizes[n] for n, rows in self.tensors.items()})
        guessed = {
            path: number for path, number in guessed.items() if path not in new and number != old[path]
        }
        changes = {
            path: (old[path], number) for path, number in (new | guessed).items() if number != old[path]
        }
        notes += guess_notes(guessed)
        return sizes, changes

    def _in_code(self, axes: dict[Layout, int]) -> dict[str, int]:
        """The attributes that the layers declare, or that `forward` uses, as the size of one of the axes."""
        old, found = self.coupling.numbers, dict[str, int]()
        by_dims = {tuple(dims(layout)): (layout.size, size) for layout, size in axes.items()}
        conditions: list[Any] = [*self.coupling.equations, *self.coupling.guards]
        pairs = [(each.left, each.right) for each in conditions]
        for pair in (*pairs, *((Attribute(path), size) for path, size in self.coupling.declared.items())):
            parts = self.expressions.variables(*pair)
            for own, (before, after) in by_dims.items():
                if set(own) <= set(parts):
                    found |= {
                        p.path: after for p in parts if isinstance(p, Attribute) and old.get(p.path) == before
                    }
        return found

    def _named(self, sizes: dict[int, int]) -> dict[str, int]:
        """The attributes that have one of the old `sizes`, and are called as if they were that."""
        layers = {f"{name}." for name, first in first_names(self.model).items() if first in self.tensors}
        found = {}
        for path, number in self.coupling.numbers.items():
            owner, _, name = path.rpartition(".")
            # A wrapper, such as an adapter, repeats the size of its layer.
            is_wrapper = name in ("out_features", "num_embeddings") and any(
                n.startswith(f"{owner}.") for n in layers
            )
            if type(number) is int and number in sizes and (is_wrapper or _SIZE.fullmatch(name)):
                found[path] = sizes[number]
        return found


def _is_integer(node: fx.Node) -> bool:
    return "dtype" in node.meta and not node.meta["dtype"].is_floating_point


def _inputs_behind(ids: fx.Node) -> set[fx.Node]:
    """The model's inputs whose values may end up in `ids`."""
    waiting, seen = [ids], set()
    while waiting:
        node = waiting.pop()
        is_ids = "dtype" not in node.meta or (_is_integer(node) and node.meta["dtype"].itemsize > 1)
        if node not in seen and is_ids and not _NOT_IDS.fullmatch(node.meta.get("operation", "")):
            seen.add(node)
            waiting += node.all_input_nodes
    return {node for node in seen if node.op == "placeholder"}
