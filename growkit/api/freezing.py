"""`new_entries`, `freeze_old` and `unfreeze`: train only what a growth added."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.apply.optimizer import keep_only, places_in, return_to
from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.integrations import fsdp
from growkit.integrations.wrappers import has_adapters, refresh_wrappers, unwrap
from growkit.pipeline.commit import Model
from growkit.pipeline.history import History, history_of
from growkit.pipeline.newness import Mask, Newness, find_new, simplest
from growkit.plan.patterns import matches, matching
from growkit.sparse.frozen_module import FrozenModule, frozen_modules, thaw
from growkit.sparse.statistics import is_tracking_norm
from growkit.torch_private import buffers_of, is_persistent, parameters_of
from growkit.trace.attributes import join
from growkit.trace.tensors import first_names


class _Before(NamedTuple):
    """A parameter as it was before it was frozen."""

    requires_grad: bool
    # The numbers of its optimizer and its group. Empty if it was in none, and None if no optimizer was given.
    place: tuple[int, ...] | None = None


def _core(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise RequestError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    fsdp.reshard(model)
    return unwrap(model)


def new_entries(model: nn.Module) -> dict[str, torch.Tensor]:
    """For each parameter, a bool tensor that is true where the last growth added an entry.

    What came after that growth, such as another head, is new too.
    """
    masks = find_new(core := _core(model)).masks
    return {
        name: torch.zeros(p.shape, dtype=torch.bool, device=p.device) | masks[name]
        for name, p in core.named_parameters()
    }


def freeze_old(model: nn.Module, optimizer: Any = None, also: str | Sequence[str] = ()) -> None:
    """From now on, training changes only the entries of `new_entries(model)`.

    The others stay bit-identical, and old layers keep their running statistics. Weights may still be loaded.

    Args:
        optimizer: Wholly old parameters leave it, with their state. It may be a list of several. Without it,
            call this before one is made.
        also: Glob patterns of layers or parameters that train whole, such as "lm_head" or "*norm".
    """
    found = find_new(core := _core(model))
    before, chosen = _before(core), _matching(also, core)
    # peft saves its adapters alone, so whatever else was trained would be lost.
    stay_fixed = found.masks.keys() if has_adapters(core) else found.later
    masks = {
        n: mask if before[n].requires_grad or n not in stay_fixed else False
        for n, mask in found.masks.items()
    }
    masks |= dict.fromkeys(chosen, True)
    if all(mask is False for mask in masks.values()):
        raise RequestError(
            "nothing would train: peft has frozen the new weights, and no adapter lies on a new layer; "
            "add such layers to its target_modules or modules_to_save"
        )
    _freeze(model, optimizer, masks, found, before)


def unfreeze(model: nn.Module, optimizer: Any = None) -> None:
    """Undo `freeze_old`. What was frozen before that call stays so.

    Args:
        optimizer: Gets the old parameters back, each in the group that it had, with a fresh state.
    """
    before, parameters = _before(core := _core(model)), dict(core.named_parameters())
    if optimizer is not None:
        places = places_in(optimizer, parameters)
        returning = {
            name: before[name].place
            for name, parameter in parameters.items()
            if before[name].requires_grad
            and not (parameter.requires_grad or places[name])
            and before[name].place != ()
        }
        keep_only(
            optimizer, parameters, {n: p for n, p in parameters.items() if places[n] or n in returning}, core
        )
        return_to(optimizer, parameters, {name: place for name, place in returning.items() if place})
    for name, parameter in parameters.items():
        parameter.requires_grad_(parameter.requires_grad or before[name].requires_grad)
    thaw(core)
    refresh_wrappers(model)


def freezing_of(model: Model, optimizer: Any) -> Callable[[Model], Model]:
    """Note how a model is frozen, and return a function that freezes what it grows into likewise."""
    if not isinstance(model, nn.Module) or not any(frozen_modules(model)):
        return lambda grown: grown
    before, masks = _before(core := _core(model)), dict[str, Mask]()
    masks |= {name: parameter.requires_grad for name, parameter in core.named_parameters()}
    for path, module, state in frozen_modules(core):
        masks |= {join(path, leaf): ~frozen for leaf, frozen in state.frozen.items()}
        masks |= {join(path, leaf): True for leaf in buffers_of(module).keys() - state.buffers}
    return partial(_freeze_grown, optimizer=optimizer, masks=masks, before=before)


def _freeze_grown(grown: Model, optimizer: Any, masks: dict[str, Mask], before: dict[str, _Before]) -> Model:
    """What trained before the growth trains, and so does what the growth added."""
    found = find_new(core := _core(grown))
    for change in (plan.change for plan in (history_of(core) or History()).last_growth):
        before = {change.renamed(name): own for name, own in before.items()}
        masks = {change.renamed(name): mask for name, mask in masks.items() if name not in change.derived}
        for name in change.tensors.keys() & masks.keys():
            if isinstance(mask := masks[name], torch.Tensor):
                masks[name] = carry_tensor(mask, change.tensors[name], True)
    for name, new in found.masks.items():
        old = masks.get(name, False)
        masks[name] = simplest(new | (old.to(new) if torch.is_tensor(old) and torch.is_tensor(new) else old))
    _freeze(grown, optimizer, masks, found, {name: before.get(name, _Before(True)) for name in found.masks})
    return grown


def _before(model: nn.Module) -> dict[str, _Before]:
    """Each parameter as it is or, in a frozen model, as it was."""
    stored = {
        parameters_of(module).get(leaf): _Before(*own)
        for _, module, state in frozen_modules(model)
        for leaf, own in state.before.items()
    }
    return {name: stored.get(p, _Before(p.requires_grad)) for name, p in model.named_parameters()}


def _matching(also: Any, model: nn.Module) -> set[str]:
    """The tensors that the patterns name. A tied one answers to all of its names."""
    patterns, names = [also] if isinstance(also, str) else also, first_names(model)
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(each, str) for each in patterns):
        raise RequestError(f'also must be a list of patterns, such as ["head"]; got {also!r:.60}')
    # A wrapper puts names of its own in front.
    forms = [next((f for f in (p, f"*.{p}") if any(matches(f, name) for name in names)), p) for p in patterns]
    return {names[name] for name in matching(forms, names)}


def _freeze(
    model: nn.Module, optimizer: Any, masks: Mapping[str, Mask], found: Newness, before: dict[str, _Before]
) -> None:
    """`masks` says what trains. It has every parameter, and those buffers that may move in any case."""
    parameters = dict((core := unwrap(model)).named_parameters())
    names = {parameter: name for name, parameter in parameters.items()}
    trained = {name: parameter for name, parameter in parameters.items() if masks[name] is not False}
    if optimizer is not None:
        places = places_in(optimizer, parameters)
        keep_only(optimizer, parameters, trained, core)
        for name, place in places.items():
            if place or (before[name].place is None and parameters[name].requires_grad):
                before[name] = before[name]._replace(place=place)
    thaw(core)
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trained).grad = None

    def is_new(path: str) -> bool:
        """A module without parameters is as new as the one around it."""
        own = [names[parameter] for parameter in core.get_submodule(path).parameters()]
        return (
            all(masks[n] is True or found.masks[n] is True for n in own)
            if own or not path
            else is_new(path.rpartition(".")[0])
        )

    kept = {
        path: [
            leaf
            for leaf in buffers_of(module)
            if is_persistent(module, leaf)
            and found.is_known(path)
            and join(path, leaf) not in masks
            and not is_new(path)
        ]
        for path, module in core.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    }
    others = [path for path, own in kept.items() if own and not is_tracking_norm(core.get_submodule(path))]
    parents = {path.rpartition(".")[0] for path in others if path} | (set(found.known) if others else set())
    for path, module in core.named_modules():
        own = {leaf: names[p] for leaf, p in module.named_parameters(recurse=False)}
        # A tied parameter needs its mask once.
        frozen = {
            leaf: ~m
            for leaf, n in own.items()
            if n == join(path, leaf) and isinstance(m := masks[n], torch.Tensor)
        }
        if own or kept.get(path) or path in parents:
            states = {leaf: tuple(before[name]) for leaf, name in own.items()}
            FrozenModule(module, states, frozen, kept.get(path, []), path in parents)
    refresh_wrappers(model)
