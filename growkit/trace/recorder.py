"""Write a torch.fx graph while the model really runs.

Symbolic tracing fails on any `if` about a shape, and torch.export bakes sizes in. Watching a real call
works for nearly every model, at the price of seeing one path through it at a time.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from growkit.integrations.einops import without_shape_cache
from growkit.torch_private import append_node, buffers_of, parameters_of, view_base, watching_modules
from growkit.trace.branches import Branch, Site, current_site
from growkit.trace.caches import purge_caches
from growkit.trace.code import public_methods
from growkit.trace.containers import output_tensors
from growkit.trace.functions import subclasses, watching_functions
from growkit.trace.graph import ModuleCall, Trace, TracedPath
from growkit.trace.operations import operation_name
from growkit.trace.paths import Path
from growkit.trace.shortcut import Shortcut
from growkit.trace.sizes import AxisOf, GuardLog, Traced, logging_guards, plain, traced
from growkit.trace.tensors import named_tensors, tensors_in

# They return no tensor, yet depend on every entry of one.
_READS_ALL = frozenset({"setitem", "tolist", "numpy", "array", "dlpack"})
# They tell of a tensor, and of nothing that growth changes.
_FACTS = frozenset({"dim", "ndim", "dtype", "device", "is_nested", "requires_grad"})
# It only moves a recurrent layer's weights in memory.
_FACTS |= {"cudnn_rnn_flatten_weight"}
# They often have nothing to do, and then return the tensor itself.
_CASTS = frozenset({"to", "contiguous", "float", "type_as"})
# Testing for a tensor is slow for anything that is not one.
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})


def _perform(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class DryRun(TorchFunctionMode):
    """Notes only which operations run on which weights, and so tells cheaply whether a path is new."""

    def __init__(self, trace: Trace, shortcut: Shortcut | None) -> None:
        super().__init__()
        self.perform = shortcut.call if shortcut else _perform
        tensors = tensors_in(trace.modules, parameters_of) | tensors_in(trace.modules, buffers_of)
        self.state_names = dict(zip(map(id, tensors.values()), tensors, strict=True))
        self.signature: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if _has_tensor(result := self.perform(func, name, args, kwargs or {})):
            self.sign(name, args)
        return result

    def sign(self, name: str, args: Any) -> None:
        if "dropout" not in name:
            self.signature += name, *filter(None, map(self.state_names.get, map(id, args)))


class Recorder(DryRun):
    """Adds one path to a trace. Modules of a `whole` type are one operation."""

    def __init__(self, trace: Trace, shortcut: Shortcut | None, whole: Collection[type]) -> None:
        super().__init__(trace, shortcut)
        self.trace, self.model, self.whole = (
            trace,
            trace.modules[0][1],
            {*whole, *subclasses(torch.jit.ScriptModule)},
        )
        self.log, self.ordinal = GuardLog(), len(trace.paths)
        self.module_paths = {id(module): path for path, module in trace.modules}
        self.nodes: dict[int, tuple[weakref.ref[torch.Tensor], fx.Node]] = {}
        self.added: list[fx.Node] = []
        self.state_nodes: dict[str, fx.Node] = {}
        self.called: dict[str, list[ModuleCall]] = {}
        self.open_calls: list[ModuleCall] = []
        self.calls: dict[str, int] = defaultdict(int)
        self.inputs: list[torch.Tensor] = []
        self.vocabularies: dict[int, int] = {}
        # Each branch that was taken on a tensor's value, and the module that took it.
        self.branches: list[tuple[Branch, str]] = []
        self.visits: Counter[Site] = Counter()
        self.opaque_depth = 0
        self.thread = threading.get_ident()

    def run(self, path: Path) -> list[torch.Tensor]:
        """Record the path, inside `restoring`. If the model fails, the trace is left as it was."""
        own = path.cloned()
        self.inputs = own.tensors()
        inputs = [
            self._bind(t, self._add("placeholder", f"input_{len(self.trace.graph.nodes)}", "input"))
            for t in self.inputs
        ]
        for name in public_methods(type(self.model)):
            vars(self.model).setdefault(name, self._watched(name, getattr(self.model, name)))
        try:
            with ExitStack() as stack:
                stack.enter_context(watching_modules(self._enter_module, self._leave_module))
                stack.enter_context(watching_functions(self._run_function))
                stack.enter_context(without_shape_cache())
                stack.enter_context(logging_guards(self.log))
                results = list(output_tensors(own.call(self.model, self)))
        except BaseException:
            for node in reversed(self.added):
                self.trace.graph.erase_node(node)
            raise
        finally:
            if self.log.was_hashed:
                purge_caches()
        outputs = [self._node(tensor) for tensor in results]
        path.vocabularies.update(self.vocabularies)
        self.trace.paths.append(TracedPath(path, inputs, outputs, list(self.state_nodes)))
        self.trace.state_nodes |= self.state_nodes
        self.trace.guards += self.log.guards
        self.trace.calls |= self.called | {
            name: self.trace.calls[name] + self.called[name] for name in self.trace.calls.keys() & self.called
        }
        return results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.log.paused:
            return func(*args, **kwargs)
        name = operation_name(func)
        self.calls[name] += 1
        if name in _FACTS:
            return func(*args, **kwargs)
        self.log.paused = True
        try:
            result = self.perform(func, name, args, kwargs)
            if has_tensor := type(result) is torch.Tensor or _has_tensor(result):
                self.sign(name, args)
            if func is torch.Tensor.__bool__:
                site = current_site()
                self.branches.append((Branch(site, result, self.visits[site]), self.log.modules[-1]))
                self.visits[site] += 1
            elif name == "embedding" and len(args) > 1:
                self._note_vocabulary(*args[:2])
            if self.opaque_depth:
                return result
            if name in ("shape", "size", "numel"):
                return self._traced_size(name, args, kwargs)
            if (has_tensor and not (name in _CASTS and result is args[0])) or name in _READS_ALL:
                self._record(func, name, args, kwargs, args[0] if name == "setitem" else result)
            return result
        finally:
            self.log.paused = False

    def _note_vocabulary(self, ids: torch.Tensor, table: torch.Tensor) -> None:
        for index, tensor in enumerate(self.inputs):
            if tensor is ids or tensor is view_base(ids):
                self.vocabularies[index] = min(len(table), self.vocabularies.get(index, len(table)))

    def _traced_size(self, name: str, args: Any, kwargs: Any) -> Any:
        node = self._node(args[0])
        sizes = [traced(size, AxisOf(node, axis)) for axis, size in enumerate(args[0].shape)]
        if name == "numel":
            return math.prod(sizes)
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        return torch.Size(sizes) if axis is None else sizes[axis]

    def _record(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        numbers: list[Traced] = []
        is_in_place = bool(args) and result is args[0]
        args = tuple([item if type(item) in _PLAIN else self._argument(item, numbers) for item in args])
        kwargs = {key: self._argument(item, numbers) for key, item in kwargs.items()} if kwargs else kwargs
        node = self._add("call_function", func, name.rpartition(".")[2], args, kwargs)
        meta = node.meta
        meta["operation"], meta["ordinal"], meta["numbers"] = name, self.calls[name], numbers
        if isinstance(result, torch.Tensor):
            if is_in_place and (base := self._known(view_base(result))):
                node.meta["writes_into"] = base
            self._bind(result, node)
            return
        node.meta["results"] = []
        for index, item in enumerate(result if isinstance(result, tuple | list) else ()):
            if isinstance(item, torch.Tensor):
                part = self._add("call_function", operator.getitem, "part", (node, index))
                node.meta["results"].append(self._bind(item, part))

    def _argument(self, item: Any, numbers: list[Traced]) -> Any:
        """Return the argument with nodes in place of its tensors, and add its traced sizes to `numbers`."""
        if (kind := type(item)) in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, item))):
            return item
        if isinstance(item, Traced):
            if item.log not in (None, self.log):
                return plain(item)
            numbers.append(item)
            return item
        if isinstance(item, torch.Tensor):
            return self._node(item)
        is_nested = isinstance(item, (tuple, list, dict, slice))
        return fx.node.map_aggregate(item, lambda part: self._argument(part, numbers)) if is_nested else item

    def _add(self, kind: str, target: Any, name: str, args: Any = (), kwargs: Any = None) -> fx.Node:
        node = append_node(self.trace.graph, kind, target, name, args, kwargs or {})
        meta = node.meta
        meta["module"], meta["path"] = self.log.modules[-1], self.ordinal
        self.added.append(node)
        return node

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> fx.Node:
        meta = node.meta
        meta["shape"], meta["dtype"] = () if tensor.is_nested else tuple(tensor.shape), tensor.dtype
        self.nodes[id(tensor)] = (weakref.ref(tensor), node)
        return node

    def _known(self, tensor: torch.Tensor | None) -> fx.Node | None:
        known = self.nodes.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if (known := self.nodes.get(id(tensor))) and known[0]() is tensor:
            return known[1]
        name = self.state_names.get(id(tensor))
        if name is None:
            node = self._add("get_attr", "_unknown", "unknown")
            node.meta["unknown"] = True
        elif (node := self.trace.state_nodes.get(name) or self.state_nodes.get(name)) is None:  # type: ignore[assignment]
            node = self.state_nodes[name] = self._add("get_attr", name, name.rpartition(".")[2])
        return self._bind(tensor, node)

    def _record_whole(self, target: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Record, as one operation, a call whose inside was not watched."""
        if not self.opaque_depth and not self.log.paused:
            self.log.paused = True
            try:
                parts = result if isinstance(result, torch.Tensor) else list(output_tensors(result))
                self._record(target, name, args, kwargs, parts)
            finally:
                self.log.paused = False

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self.thread:
            path = self.module_paths.get(id(module), self.log.modules[-1])
            self.log.modules.append(path)
            self._open_call(path, args)
            self.opaque_depth += type(module) in self.whole

    def _leave_module(self, module: nn.Module, args: Any, *kwargs_and_result: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        if type(module) in self.whole:
            self.opaque_depth -= 1
            # After an exception torch calls the hook without the keyword arguments.
            if len(kwargs_and_result) == 2:
                kwargs, result = kwargs_and_result
                scripted = isinstance(module, torch.jit.ScriptModule)
                name = "TorchScript" if scripted else type(module).__name__
                self._record_whole(type(module), name, args, {**named_tensors(module), **kwargs}, result)
        self.log.modules.pop()
        call = self.open_calls.pop()
        call.outputs.extend(self._nodes_in(kwargs_and_result[-1]))
        if len(kwargs_and_result) == 2 and kwargs_and_result[0]:
            call.keywords.extend(self._nodes_in(kwargs_and_result[0]))

    def _nodes_in(self, value: Any) -> list[fx.Node]:
        single = value[0] if type(value) is tuple and len(value) == 1 else value
        if type(single) is torch.Tensor:
            known = self.nodes.get(id(single))
            return [known[1]] if known and known[0]() is single else []
        return [node for tensor in output_tensors(value, 2) if (node := self._known(tensor))]

    def _open_call(self, path: str, args: Any) -> None:
        self.open_calls.append(call := ModuleCall(self._nodes_in(args), [], []))
        self.called.setdefault(path, []).append(call)

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watching(*args: Any, **kwargs: Any) -> Any:
            self._open_call(f"{name}()", (*args, *kwargs.values()))
            result = None
            try:
                return (result := method(*args, **kwargs))
            finally:
                self.open_calls.pop().outputs.extend(self._nodes_in(result))

        return watching

    def _run_function(self, kind: type, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a custom autograd function as one operation: its backward pass may assume sizes."""
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        self.opaque_depth += 1
        try:
            result = forward(*args, **kwargs)
        finally:
            self.opaque_depth -= 1
        given = [arg for arg in args if not isinstance(arg, torch.autograd.function.FunctionCtx)]
        self._record_whole(kind, kind.__name__, given, kwargs, result)
        return result


def _has_tensor(result: Any) -> bool:
    if type(result) is torch.Tensor:
        return True
    if type(result) in _PLAIN or type(result) is torch.Size:
        return False
    if isinstance(result, tuple | list):
        return any(isinstance(item, torch.Tensor) for item in result)
    return isinstance(result, torch.Tensor)
