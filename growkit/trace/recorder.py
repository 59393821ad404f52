"""Write a torch.fx graph while the model really runs.

Symbolic tracing fails on any `if` about a shape, and torch.export bakes sizes in. Watching a real call
works for nearly every model, at the price of seeing one path through it.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from growkit.errors import Attempt, TraceError, refusing
from growkit.torch_private import buffers_of, parameters_of, view_base, watching_modules
from growkit.trace import attributes
from growkit.trace.example import Example, output_tensors
from growkit.trace.operations import operation_name
from growkit.trace.restore import restoring
from growkit.trace.shortcut import NeedsValues, Shortcut
from growkit.trace.sizes import Arithmetic, AxisOf, Guard, GuardLog, Traced, logging_guards, traced
from growkit.trace.tensors import named_tensors, tensors_in

# They return no tensor, yet depend on every entry of one.
_READS_ALL = frozenset({"setitem", "tolist", "numpy", "array", "dlpack"})


class ModuleCall(NamedTuple):
    """The tensors that one call of a module or method took and returned."""

    inputs: list[fx.Node]
    outputs: list[fx.Node]


@dataclass
class Trace:
    graph: fx.Graph
    guards: list[Guard]
    outputs: list[fx.Node]
    # By module path; and for the model's own public methods, under names such as "forward_features()".
    calls: dict[str, list[ModuleCall]]
    # Modules that have to be in train mode for auxiliary heads to run.
    train_modules: list[str]
    # The model's numeric attributes by path.
    numbers: dict[str, Any]
    modules: list[tuple[str, nn.Module]]
    parameters: list[str]

    @property
    def unused(self) -> list[str]:
        used = {node.target for node in self.graph.find_nodes(op="get_attr")}
        return [name for name in self.parameters if name not in used]


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, whole: Collection[type], shortcut: Shortcut | None) -> None:
        super().__init__()
        self.model = model
        self.whole = tuple(whole)
        self.shortcut = shortcut
        self.graph = fx.Graph()
        self.log = GuardLog()
        self.called: dict[str, list[ModuleCall]] = {}
        self.open_calls: list[ModuleCall] = []
        self.modules = attributes.walk(model)
        parameters = tensors_in(self.modules, parameters_of)
        self.parameters = list(parameters)
        self.state_names = {
            id(t): name for name, t in (parameters | tensors_in(self.modules, buffers_of)).items()
        }
        self.state_nodes: dict[str, fx.Node] = {}
        self.module_paths = {id(module): path for path, module in self.modules}
        self.nodes: dict[int, tuple[weakref.ref[torch.Tensor], fx.Node]] = {}
        self.calls: Counter[str] = Counter()
        self.opaque_depth = 0
        self.thread = threading.get_ident()
        for name in public_methods(type(model)) - vars(model).keys():
            vars(model)[name] = self._watched(name, getattr(model, name))

    def run(self, example: Example) -> list[fx.Node]:
        self.nodes.clear()
        example = example.cloned()
        for tensor in example.tensors():
            self._bind(tensor, self._add("placeholder", f"input_{len(self.graph.nodes)}", "input"))
        with ExitStack() as stack:
            stack.enter_context(watching_modules(self._enter_module, self._leave_module))
            stack.enter_context(self._watching_autograd_functions())
            stack.enter_context(logging_guards(self.log))
            stack.enter_context(self)
            result = example.call(self.model)
        return [self._node(tensor) for tensor in output_tensors(result)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.log.paused:
            return func(*args, **kwargs)
        name = operation_name(func)
        self.calls[name] += 1
        self.log.paused = True
        try:
            result = self.shortcut.call(func, name, args, kwargs) if self.shortcut else func(*args, **kwargs)
            if self.opaque_depth:
                return result
            if name in ("shape", "size", "numel"):
                return self._traced_size(name, args, kwargs)
            if name in _READS_ALL or _has_tensor(result):
                self._record(func, name, args, kwargs, args[0] if name == "setitem" else result)
            return result
        finally:
            self.log.paused = False

    def _traced_size(self, name: str, args: Any, kwargs: Any) -> Any:
        node = self._node(args[0])
        sizes = [traced(size, AxisOf(node, axis)) for axis, size in enumerate(args[0].shape)]
        if name == "numel":
            return math.prod(sizes)
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        return torch.Size(sizes) if axis is None else sizes[axis]

    def _record(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        numbers = []

        def to_node(item: Any) -> Any:
            if isinstance(item, Traced):
                numbers.append(item)
            return self._node(item) if isinstance(item, torch.Tensor) else item

        is_in_place = bool(args) and result is args[0]
        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), to_node)
        node = self._add("call_function", func, name.rpartition(".")[2], args, kwargs)
        node.meta.update(operation=name, ordinal=self.calls[name], numbers=numbers)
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

    def _add(self, kind: str, target: Any, name: str, args: Any = (), kwargs: Any = None) -> fx.Node:
        # Arguments given to `create_node` are searched through in Python, which takes longer than the rest.
        node = self.graph.create_node(kind, target, name=name)
        if args:
            node.args = args
        if kwargs:
            node.kwargs = kwargs
        node.meta["module"] = self.log.modules[-1]
        return node

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> fx.Node:
        node.meta.update(shape=() if tensor.is_nested else tuple(tensor.shape), dtype=tensor.dtype)
        self.nodes[id(tensor)] = (weakref.ref(tensor), node)
        return node

    def _known(self, tensor: torch.Tensor | None) -> fx.Node | None:
        known = self.nodes.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if known := self._known(tensor):
            return known
        name = self.state_names.get(id(tensor))
        if name is None:
            node = self._add("get_attr", "_unknown", "unknown")
            node.meta["unknown"] = True
        elif (node := self.state_nodes.get(name)) is None:  # type: ignore[assignment]
            node = self.state_nodes[name] = self._add("get_attr", name, name.replace(".", "_"))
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

    def _is_whole(self, module: nn.Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule) or type(module) in self.whole

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self.thread:
            path = self.module_paths.get(id(module), self.log.modules[-1])
            self.log.modules.append(path)
            self._open_call(path, args)
            self.opaque_depth += self._is_whole(module)

    def _leave_module(self, module: nn.Module, args: Any, *kwargs_and_result: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        if self._is_whole(module):
            self.opaque_depth -= 1
            # After an exception torch calls the hook without the keyword arguments.
            if len(kwargs_and_result) == 2:
                kwargs, result = kwargs_and_result
                scripted = isinstance(module, torch.jit.ScriptModule)
                name = "TorchScript" if scripted else type(module).__name__
                self._record_whole(type(module), name, args, {**named_tensors(module), **kwargs}, result)
        self.log.modules.pop()
        self._close_call(kwargs_and_result[-1])

    def _nodes_in(self, value: Any) -> list[fx.Node]:
        tensors = [value] if isinstance(value, torch.Tensor) else output_tensors(value, 2)
        return [node for tensor in tensors if (node := self._known(tensor))]

    def _open_call(self, path: str, args: Any) -> None:
        self.open_calls.append(call := ModuleCall(self._nodes_in(args), []))
        self.called.setdefault(path, []).append(call)

    def _close_call(self, result: Any) -> None:
        self.open_calls.pop().outputs.extend(self._nodes_in(result))

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watching(*args: Any, **kwargs: Any) -> Any:
            self._open_call(f"{name}()", (*args, *kwargs.values()))
            result = None
            try:
                return (result := method(*args, **kwargs))
            finally:
                self._close_call(result)

        return watching

    @contextmanager
    def _watching_autograd_functions(self) -> Iterator[None]:
        """A custom backward pass may assume sizes that its forward pass does not show."""

        def watched(cls: type, forward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(forward)
            def watching(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != self.thread:
                    return forward(*args, **kwargs)
                self.opaque_depth += 1
                try:
                    result = forward(*args, **kwargs)
                finally:
                    self.opaque_depth -= 1
                given = [arg for arg in args if not isinstance(arg, torch.autograd.function.FunctionCtx)]
                self._record_whole(cls, cls.__name__, given, kwargs, result)
                return result

            return watching

        # `apply` is native code, and models keep references to it; `forward` is looked up on each call.
        originals = {cls: vars(cls)["forward"] for cls in _autograd_functions(torch.autograd.Function)}
        try:
            for cls in originals:
                cls.forward = staticmethod(watched(cls, cls.forward))
            yield
        finally:
            for cls, forward in originals.items():
                cls.forward = forward


def _autograd_functions(base: Any) -> Iterator[Any]:
    for cls in base.__subclasses__():
        # Activation checkpointing only calls the model's own code again.
        if "forward" in vars(cls) and cls.__module__ != "torch.utils.checkpoint":
            yield cls
        yield from _autograd_functions(cls)


@functools.cache
def public_methods(kind: type) -> frozenset[str]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    own = members.keys() - dir(nn.Module)
    return frozenset(name for name in own if isinstance(members[name], FunctionType) and name[0] != "_")


def _has_tensor(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return any(isinstance(item, torch.Tensor) for item in result)
    return isinstance(result, torch.Tensor)


def set_training(model: nn.Module, paths: Collection[str]) -> None:
    """Put just these modules in train mode: their children, BatchNorm among them, stay as they are."""
    for path in paths:
        model.get_submodule(path).training = True


def _trace_training(recorder: _Recorder, example: Example, trace: Trace) -> None:
    """Add a second pass if it reaches parameters that eval mode left out, such as auxiliary heads."""
    model = recorder.model
    untouched = [name for name in recorder.parameters if name not in recorder.state_nodes]
    if not untouched:
        return
    prefixes = {name[:end] for name in untouched for end, letter in enumerate(name) if letter == "."}
    paths = [path for path, _ in recorder.modules if path == "" or path in prefixes]
    paths = [path for path in paths if path in recorder.called]
    nodes, guards, called = (
        len(trace.graph.nodes),
        len(trace.guards),
        {path: list(calls) for path, calls in recorder.called.items()},
    )
    set_training(model, paths)
    outputs = []
    # Train mode often needs targets; the parameters then count as unused.
    with Attempt("tracing in train mode"):
        outputs = recorder.run(example)
    if outputs and any(name in recorder.state_nodes for name in untouched):
        trace.outputs += outputs
        trace.train_modules = paths
        return
    for node in reversed(list(trace.graph.nodes)[nodes:]):
        trace.graph.erase_node(node)
    del trace.guards[guards:]
    trace.calls = called


def _only_picks_a_kernel(model: nn.Module, guard: Guard) -> bool:
    """torch's attention layers test for an even number of heads, to choose between equivalent paths."""
    is_parity = isinstance(guard.left, Arithmetic) and guard.left.apply is operator.mod
    return is_parity and type(model.get_submodule(guard.module)).__module__.startswith("torch.nn.")


def trace_model(model: nn.Module, example: Example, whole: Collection[type] = ()) -> Trace:
    """Trace the model in eval mode and leave it as it was. Modules of a `whole` type are one operation."""
    with suppress(NeedsValues, TraceError):
        return _trace(model, example, whole, Shortcut())
    return _trace(model, example, whole, None)


def _trace(model: nn.Module, example: Example, whole: Collection[type], shortcut: Shortcut | None) -> Trace:
    with restoring(model) as owners:
        numbers = attributes.numbers_of(owners, label=True)
        recorder = _Recorder(model, whole, shortcut)
        shapes = ", ".join(str(list(tensor.shape)) for tensor in example.tensors())
        with refusing(TraceError, f"the model does not run on inputs of shape {shapes}"):
            outputs = recorder.run(example)
        if not outputs:
            raise TraceError("the model returns no tensor, so there is nothing to keep the same")
        trace = Trace(
            recorder.graph,
            recorder.log.guards,
            outputs,
            recorder.called,
            [],
            numbers,
            recorder.modules,
            recorder.parameters,
        )
        _trace_training(recorder, example, trace)
    trace.guards = [guard for guard in trace.guards if not _only_picks_a_kernel(model, guard)]
    trace.graph.output(tuple(trace.outputs))
    return trace
