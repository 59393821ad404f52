"""Trace the given paths through a model, and search for the others."""

import operator
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

from torch import fx, nn

from growkit.errors import Attempt, TraceError, refusing
from growkit.integrations.libraries import is_users
from growkit.integrations.transformers import has_config
from growkit.integrations.transformers_media import VIDEO
from growkit.limits import without_collector
from growkit.torch_private import parameters_of
from growkit.trace import attributes
from growkit.trace.code import has_users_code, methods_of, public_methods, uses_of
from growkit.trace.containers import output_tensors
from growkit.trace.example import Example, Examples
from growkit.trace.graph import Interface, ModuleCall, Trace
from growkit.trace.guesses import guessed_calls
from growkit.trace.modes import SideEffectGuard
from growkit.trace.paths import Path, PathKind, training_modules
from growkit.trace.recorder import DryRun, Recorder
from growkit.trace.restore import restoring
from growkit.trace.shortcut import NeedsValues, Shortcut
from growkit.trace.sizes import Arithmetic, Guard
from growkit.trace.tensors import tensors_in
from growkit.trace.towers import Towers, examples_with, find_towers
from growkit.trace.unreached import unreached_layers
from growkit.trace.variations import (
    Branches,
    in_training,
    like_modules,
    optional_arguments,
    other_branches,
    plain_variations,
    searching_variations,
    with_contexts,
)

# The search may run this many operations for each of the given paths', and at least the second number.
_EFFORT, _LEAST_EFFORT = 30, 30_000
# What one more run costs beside its operations, for each module.
_OVERHEAD = 1
# A forced branch may make a loop endless, so such a path gets only this share of the effort.
_FORCED_SHARE = 0.1
_THROUGH_THE_MODEL = (PathKind.GIVEN, PathKind.TRAINING, PathKind.VARIED, PathKind.METHOD)


@without_collector()
def trace_model(
    model: nn.Module,
    examples: Example | Examples,
    whole: Collection[type] = (),
    earlier: Sequence[Example] = (),
) -> Trace:
    """Trace the examples and the other paths that can be found. The model is left as it was.

    Modules of a `whole` type are one operation. The examples of `earlier` growths count as given, if the
    model still runs on them.
    """
    explorer = _Explorer(model, whole)
    for example in (given := Examples.of(examples)):
        explorer.require(explorer.path_of(example))
    towers = [t for t in find_towers(explorer.trace.modules) if not any(map(t.are_fed_by, given))]
    for each in towers:
        explorer.feed(each)
    fed = list(explorer.trace.state_nodes)
    explorer.effort = explorer.full_effort = max(_EFFORT * len(explorer.trace.graph.nodes), _LEAST_EFFORT)
    for example in earlier:
        explorer.offer(explorer.path_of(example))
    for search in (explorer.call_methods, explorer.call_layers):
        explorer.vary_new_paths()
        search()
    explorer.vary_new_paths()
    trace = explorer.finish()
    varied = [name for each in trace.paths if each.path.kind in _THROUGH_THE_MODEL for name in each.reached]
    # A stored example has no real token ids, so a transformers model may drop its tower's result.
    trace.idle_towers = [t for t in towers if t.are_idle(fed if has_config(t.module) else fed + varied)]
    return trace


class _Explorer:
    def __init__(self, model: nn.Module, whole: Collection[type]) -> None:
        modules = attributes.walk(model)
        self.model, self.whole = model, whole
        self.trace = Trace(modules, list(tensors_in(modules, parameters_of)))
        self.seen: set[Any] = set()
        self.idle: set[str] = set()
        # Traced paths that have not been varied yet, with the branches that each took.
        self.waiting: deque[tuple[Path, Branches]] = deque()
        self.effort = self.full_effort = 0
        self.has_train_mode = bool(training_modules(modules))
        self.needs_values = False
        self.has_users_code = any(
            map(has_users_code, {type(module): module for _, module in modules}.values())
        )

    @cached_property
    def parameters_in(self) -> dict[str, list[str]]:
        """The names of the parameters inside each module."""
        found: dict[str, list[str]] = {}
        for parameter in self.trace.parameters:
            for owner in attributes.ancestors(parameter):
                found.setdefault(owner, []).append(parameter)
        return found

    def _run(self, path: Path, *, record: bool) -> tuple[Any, Any]:
        """Run a path. Return the mode that watched it, and a signature that tells it from other paths."""
        limit = min(self.effort, self.full_effort * (_FORCED_SHARE if path.branch else 1))
        for shortcut in [None] if self.needs_values else [Shortcut(), None]:
            is_own = path.kind not in (PathKind.GIVEN, PathKind.TRAINING)
            with (
                restoring(self.model, self.trace.modules) as owners,
                suppress(NeedsValues, *[Exception] * (shortcut is not None and record)),
            ):
                mode: Any
                with SideEffectGuard(self.model.parameters(), limit) if is_own else nullcontext():
                    if record:
                        numbers = attributes.numbers_of(owners, label=True)
                        outputs = (mode := Recorder(self.trace, shortcut, self.whole)).run(path)
                        self.trace.numbers = self.trace.numbers or numbers
                        self.waiting.append((path, mode.branches))
                    else:
                        mode = DryRun(self.trace, shortcut)
                        try:
                            outputs = list(output_tensors(path.cloned().call(self.model, mode)))
                        finally:
                            self.effort -= len(mode.signature) + _OVERHEAD * len(self.trace.modules)
                self.needs_values |= shortcut is None and path.kind is PathKind.GIVEN
                return mode, (path.example.method, *mode.signature, *(tensor.shape[1:] for tensor in outputs))
        raise AssertionError

    def path_of(self, example: Example) -> Path:
        """Make a path of a given example, with a label that no other path has."""
        name = "the model" if example.method == "forward" else f"{example.method}()"
        count = sum(traced.path.example.method == example.method for traced in self.trace.paths)
        return Path(example, label=f"{name} on example {count + 1}" if count else name)

    def require(self, path: Path) -> None:
        """Trace a path that the model has to run."""
        shapes = ", ".join(str(list(tensor.shape)) for tensor in path.tensors())
        with refusing(TraceError, f"{path.label} does not run on inputs of shape {shapes}"):
            _, signature = self._run(path, record=True)
        if not self.trace.paths[-1].outputs:
            raise TraceError(
                f"{path.label} returns no tensor, so there is nothing to keep the same; "
                "give an Example of a method that does"
            )
        self.seen.add(signature)

    def feed(self, towers: Towers) -> None:
        """Trace a transformers model on an input for these towers, unless the examples have one."""
        is_video = towers.medium is VIDEO  # It goes through the tower for images, but by a way of its own.
        if has_config(towers.module) and towers.are_idle(list(self.trace.state_nodes)) != is_video:
            label = f"{towers.path or 'the model'} on {towers.medium.name}"
            for example in examples_with(towers.module, towers.medium, towers.path or "forward"):
                with Attempt(label):
                    self.require(Path(example, label=label))
                if not towers.are_idle(list(self.trace.state_nodes)):
                    break

    def offer(self, path: Path, *, needs_layers: bool = False) -> bool | None:
        """Trace the path if it is new, and say whether it was; None if the model fails on it."""
        # What a model warns of on a made-up call is not the user's concern.
        with Attempt(path.label), warnings.catch_warnings(action="ignore"):
            dry_run, signature = self._run(path, record=False)
            has_outputs = not isinstance(signature[-1], str)
            is_new = has_outputs and signature not in self.seen
            if needs_layers:
                reached = set(self.trace.unused).intersection(dry_run.signature)
                is_new &= bool(reached) and not self._is_another_kind(path, reached)
            if is_new:
                self.seen.add(signature)
                self._run(path, record=True)
            return is_new
        return None

    def _is_another_kind(self, path: Path, reached: set[str]) -> bool:
        """Whether the path only changes what kind a layer is, as norm="rms" does, and so wakes its bias."""
        changed = path.attribute
        is_kind = bool(changed and any(changed.modules) and isinstance(changed.value, str))
        is_kind = is_kind and all(self.model.get_parameter(name).ndim < 2 for name in reached)
        self.idle |= reached if is_kind else set()
        return is_kind

    def _first_that_runs(self, paths: Iterable[Path]) -> bool:
        return any(self.offer(path) is not None for path in paths if self.effort > 0)

    def _has_unreached(self, name: str) -> bool:
        inside = self.parameters_in.get(name, ())
        return any(parameter not in self.trace.state_nodes for parameter in inside)

    def vary_new_paths(self) -> None:
        while self.waiting:
            path, branches = self.waiting.popleft()
            if self.has_train_mode and not path.training:
                training, is_given = in_training(path), path.kind is PathKind.GIVEN
                # In train mode a library's code adds little but dropout, unless it has layers to spare.
                may_differ = self.has_users_code or self.trace.unused
                is_new = may_differ and (is_given or self.effort > 0) and self.offer(training)
                self.trace.repeats += [training] * (is_given and not is_new)
            if self.effort > 0 and (self.has_users_code or self.trace.unused):
                self._vary(path, branches)

    def _vary(self, path: Path, branches: Branches) -> None:
        for variation in list(plain_variations(self.trace, path)):
            if self.effort > 0:
                self.offer(variation)
        for variations in [
            *other_branches(self.trace, path, branches),
            *optional_arguments(self.trace, path),
        ]:
            self._first_that_runs(variations)
        if self.trace.unused and not path.training:
            for variation in with_contexts(self.trace, path):
                self.offer(variation, needs_layers=True)
            self._search_for_layers(path, branches)

    def _search_for_layers(self, path: Path, branches: Branches) -> None:
        """Vary the modules that have idle layers, the innermost first: they have the fewest ways to go."""
        searched: set[str] = set()
        for name, module in reversed(self.trace.modules):
            has_code = name in self.trace.calls and not type(module).__module__.startswith("torch.")
            if has_code and name not in searched and self.effort > 0 and self._has_unreached(name):
                searched.update(names := like_modules(self.trace, name))
                for variation in searching_variations(self.trace, path, name, names, branches):
                    if not any(map(self._has_unreached, names)) or self.effort <= 0:
                        break
                    self.offer(variation, needs_layers=True)

    def call_methods(self) -> None:
        """Call the user's other public methods, on guessed inputs."""
        given = {traced.path.example.method for traced in self.trace.paths}
        for owner, module in self.trace.modules if self.has_users_code else ():
            for name in public_methods(type(module)) if has_users_code(module) else ():
                method = attributes.join(owner, name)
                is_known = (
                    method in given
                    or f"{method}()" in self.trace.calls
                    or (owner and _is_helper(module, name))
                )
                if not is_known and is_users(methods_of(type(module))[name]):
                    self._call_method(module, name, method)

    def _call_method(self, module: nn.Module, name: str, method: str) -> None:
        uses = uses_of(module, name)
        if not uses.returns or not uses.modules:
            return
        kind = PathKind.METHOD if module is self.model else PathKind.INNER
        calls = guessed_calls(self.trace, method, getattr(module, name), uses.modules) if uses.is_pure else ()
        if (
            not self._first_that_runs(Path(call, kind, f"{method}()") for call in calls)
            and module is self.model
        ):
            inside = {id(child) for used in uses.modules for child in (used, *_items(used))}
            known = [
                c for path, m in self.trace.modules if id(m) in inside for c in self.trace.calls.get(path, ())
            ]
            nodes = [node for call in known for node in (*call.inputs, *call.outputs)]
            what = f"may be used by {name}(), which did not run; add growkit.Example(..., method={name!r})"
            self.trace.interfaces.append(Interface(nodes, what))

    def call_layers(self) -> None:
        """Call the outermost modules that no path has called, on guessed inputs."""
        for name, module in self.trace.modules if self.trace.unused else ():
            is_compound = "forward" in methods_of(type(module)) and any(module.children())
            if name not in self.trace.calls and is_compound and self._has_unreached(name):
                calls = guessed_calls(self.trace, name, module.forward, [module])
                self._first_that_runs(Path(call, PathKind.LAYER, name) for call in calls)

    def finish(self) -> Trace:
        trace = self.trace
        trace.interfaces += [
            Interface(
                [*call.inputs, *call.outputs],
                f"is an input or output of {name}(); choose it with only= to widen it",
            )
            for name in public_methods(type(self.model))
            if _is_offered(self.model, name)
            for call in trace.calls.get(f"{name}()", ())
            if _is_an_end(call)
        ]
        if trace.unused or self.has_users_code or len(trace.paths) > 1:
            trace.unreached = [layer for layer in unreached_layers(trace) if layer.layer not in self.idle]
        trace.guards = [guard for guard in trace.guards if not _only_picks_a_kernel(self.model, guard)]
        trace.graph.output(tuple(node for traced in trace.paths for node in traced.outputs))
        return trace


def _items(module: nn.Module) -> list[nn.Module]:
    return list(module.children()) if isinstance(module, nn.ModuleList | nn.ModuleDict) else []


def _is_helper(module: nn.Module, name: str) -> bool:
    forward = methods_of(type(module)).get("forward")
    return forward is not None and name in forward.__code__.co_names


def _is_offered(model: nn.Module, name: str) -> bool:
    """Whether users may call this method and keep its result. `forward_features` and the like are inner."""
    is_own = is_users(methods_of(type(model))[name])
    return name in ("encode", "decode") or (is_own and not name.startswith("forward"))


def _is_an_end(call: ModuleCall) -> bool:
    """Whether the call has the model's first layers or its last, as `encode` and `decode` do."""
    before, through = _weights_behind(call.inputs), _weights_behind(call.outputs)
    waiting, after = list(call.outputs), set[fx.Node]()
    while waiting:
        users = waiting.pop().users.keys() - after
        after |= users
        waiting += users
    return bool(call.inputs and through - before) and (not before or _weights_behind(after) <= through)


def _weights_behind(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    waiting, seen = list(nodes), set[fx.Node]()
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - seen
        seen |= sources
        waiting += sources
    return {
        node
        for node in seen
        if node.op == "get_attr" and len(node.meta["shape"]) > 1 and "unknown" not in node.meta
    }


def _only_picks_a_kernel(model: nn.Module, guard: Guard) -> bool:
    """Whether this is torch's test for an even number of heads, which chooses between equivalent kernels."""
    is_parity = isinstance(guard.left, Arithmetic) and guard.left.apply is operator.mod
    return is_parity and type(model.get_submodule(guard.module)).__module__.startswith("torch.nn.")
