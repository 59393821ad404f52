"""Sizes that describe a model without steering it, such as timm's `num_features` and `feature_info`.

No equation reaches them, so each is matched with a width of its module: by its name, by its value and,
where several widths have that value, by the tensors that go into and come out of the module.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from torch import fx, nn

from growkit.couple.expressions import Expressions
from growkit.couple.groups import ChannelGroup
from growkit.couple.layout import Layout
from growkit.couple.values import Coupling
from growkit.plan.attributes import read_attributes
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.graph import Trace

_WIDTH = re.compile(
    r"(.*_)?(dims?|features?|feats|channels?|chs?|chans|(in|out)?planes|widths?|filters|units|embd|hidden|classes)"
    r"(_in|_out|_list)?|dim_(in|out|model|feedforward)|d_(model|ff|inner|hidden|in|out)"
    r"|(.*_)?(hidden|intermediate|embed|embedding|feature|latent|output|input)_sizes?"
)
_NO_WIDTH = re.compile(
    r"(^|_)(head_dim|key|qk|kv|base|group|max|min|kernel|window|patch|img|image|per|rot\w*)(_|$)"
)
_HEAD_COUNT = re.compile(r"(n(um)?_?)?(attention_|key_value_|kv_)?heads?")
_STAGE = re.compile(r"(|.*\.)feature_info(\.info)?\.\d+\.num_chs")
_INNER = re.compile(r"(hidden|inner|mid|intermediate|mlp)(_(dim|features|channels|chs))?|intermediate_size")
_HEADS = ("global_pool", "head", "classifier", "fc")
# A `dim` is often an axis, and then never as large as a width worth following.
_LAST_AXIS = 4


@cache
def _is_width(name: str) -> bool:
    return bool(_WIDTH.fullmatch(name)) and not _NO_WIDTH.search(name)


def _enclosing(name: str) -> list[str]:
    return ["", *(name[:end] for end, letter in enumerate(name) if letter == ".")]


class _Widths:
    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        coupling: Coupling,
        groups: Sequence[ChannelGroup],
        growth: Mapping[Any, int],
    ) -> None:
        self.model, self.calls, self.coupling, self.growth = model, trace.calls, coupling, growth
        self.expressions = Expressions(coupling)
        # By module and old size: the new sizes of its weights' axes, and of what its last layer reads.
        self.inside: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        self.last_read: dict[str, list[Layout]] = {}
        self.heads: dict[tuple[str, int], set[int]] = defaultdict(set)
        for leaf in coupling.leaves.values():
            modules = _enclosing(leaf.name) if leaf.written_axes else []
            for axis in leaf.summed_axes | leaf.written_axes:
                size = self.expressions.value(leaf.axes[axis], growth)
                for module in modules:
                    self.inside[module, leaf.axes[axis].size][size] += 1
        for port, leaf, _ in coupling.writers:
            if not port.value.static:
                read = [leaf.axes[axis] for axis in leaf.summed_axes]
                self.last_read.update(dict.fromkeys(_enclosing(leaf.name), read))
        for group in groups:
            for layer in group.writers if group.unit > 1 else ():
                for module in (layer, *_enclosing(layer)):
                    self.heads[module, group.dim.size].add(self.expressions.value(group.dim, growth))

    def _among(self, axes: Iterable[Layout], old: int) -> set[int]:
        sizes = {self.expressions.value(axis, self.growth) for axis in axes if axis.size == old}
        # Beside channels that grow, a side of the image may have the same size.
        return sizes - {old} or sizes

    def _at(self, call: str, side: str, old: int) -> set[int]:
        nodes: list[fx.Node] = getattr(self.calls[call][0], side) if self.calls.get(call) else []
        values = [self.coupling.values[node] for node in nodes if node in self.coupling.values]
        return self._among((axis for value in values for axis in value.axes[value.ndim > 1 :]), old)

    def _clues(self, module: str, name: str, old: int) -> Iterator[set[int]]:
        """The sizes that the attribute may have to take, from the most telling source to the least."""
        inside, words = self.inside.get((module, old), Counter()), name.split("_")
        inputs, outputs = self._at(module, "inputs", old), self._at(module, "outputs", old)
        if name == "head_hidden_size":
            yield set() if self.coupling.numbers.get(join(module, "num_classes")) else outputs
            yield self._among(self.last_read.get(module, ()), old)
        elif name == "num_features":
            yield set() if module else self._at("forward_features()", "outputs", old)
            yield from (self._at(join(module, child), "inputs", old) for child in _HEADS)
        elif {"out", "output", "classes"}.intersection(words):
            yield outputs
        elif {"in", "input"}.intersection(words):
            yield inputs
        elif _INNER.fullmatch(name):
            yield set(inside - Counter(inputs) - Counter(outputs))
        yield set(inside)
        if inside:
            ranked = inside.most_common()
            # A stream is on more weights than the inside of any block.
            is_inner = _INNER.fullmatch(name) and "hidden" not in words
            yield from () if is_inner else (outputs & inside.keys(), inputs & inside.keys())
            yield {size for size, count in ranked if count == ranked[-1 if is_inner else 0][1]}

    def of_attribute(self, module: str, name: str, old: int) -> int | None:
        if _HEAD_COUNT.fullmatch(name):
            return _single([self.heads.get((module, old), set())])
        if not _is_width(name) or (old <= _LAST_AXIS and name.endswith(("dim", "dims"))):
            return None
        if name == "width" and join(module, "height") in self.coupling.numbers:
            return None
        return _single(self._clues(module, name, old))

    def of_stage(self, module: str, entry: str, old: int) -> int | None:
        """An entry of timm's `feature_info` names the module that gives the features."""
        stage = attributes.read(self.model, entry)
        name, side = (
            str(stage.get("module")),
            "inputs" if stage.get("hook_type") == "forward_pre" else "outputs",
        )
        # timm's feature extractors flatten the model's names, or keep the model as a child.
        paths = [join(module, spelling) for spelling in (name, name.replace(".", "_"), f"model.{name}")]
        parts = [call for call in reversed(self.calls) if call.startswith(f"{paths[0]}.")]
        clues = (self._at(path, side, old) for path in (*paths, *sorted(parts, key=lambda p: p.count("."))))
        return _single(clues) or _single([set(self.inside.get((module, old), ()))])


def _single(clues: Iterable[set[int]]) -> int | None:
    return next((min(sizes) for sizes in clues if len(sizes) == 1), None)


def described_sizes(
    model: nn.Module,
    trace: Trace,
    coupling: Coupling,
    groups: Sequence[ChannelGroup],
    growth: Mapping[Any, int],
) -> dict[str, int]:
    widths, found = _Widths(model, trace, coupling, groups, growth), {}
    decided = read_attributes(coupling) | coupling.declared.keys()
    for path, old in coupling.numbers.items():
        if path in decided or not isinstance(old, int):
            continue
        module, _, name = path.rpartition(".")
        if name == "num_chs" and (stage := _STAGE.fullmatch(path)):
            new = widths.of_stage(stage[1][:-1], module, old)
        elif name.isdigit():
            new = widths.of_attribute(*module.rpartition(".")[::2], old)
        else:
            new = widths.of_attribute(module, name, old)
        if new is not None:
            found[path] = new
    return found
