"""Skip, in train mode, blocks whose weights make them return their input."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn


class Echo(NamedTuple):
    """A result that is one of the arguments, or zeros like it."""

    key: int | str
    is_zero: bool


# What an identity block returns: an Echo, None, or a tuple or list of those. UNKNOWN is anything else.
Form = Any
UNKNOWN = "unknown"


def _form_of(result: Any, arguments: dict[int | str, torch.Tensor], first_only: bool = False) -> Form:
    if type(result) in (tuple, list):
        parts = [_form_of(item, arguments) for item in result]
        if first_only:
            parts[1:] = [None if part == UNKNOWN else part for part in parts[1:]]
        return UNKNOWN if UNKNOWN in parts else type(result)(parts)
    if not isinstance(result, torch.Tensor):
        return None if result is None else UNKNOWN
    alike = {key: t for key, t in arguments.items() if (t.shape, t.dtype) == (result.shape, result.dtype)}
    same = (Echo(key, False) for key, tensor in alike.items() if torch.equal(tensor, result))
    return next(same, None) or (Echo(next(iter(alike)), True) if alike and not result.any() else UNKNOWN)


@contextmanager
def recording_forms(
    modules: Sequence[nn.Module], first_only: Collection[nn.Module]
) -> Iterator[dict[nn.Module, Form]]:
    """What each module returns in terms of its arguments, if that is the same in every call.

    Of the modules in `first_only`, the model reads no result but the first.
    """
    forms: dict[nn.Module, Form] = {}
    given: dict[nn.Module, dict[int | str, torch.Tensor]] = {}

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        named = {**dict(enumerate(args)), **kwargs}
        given[module] = {key: value.clone() for key, value in named.items() if torch.is_tensor(value)}

    def after(module: nn.Module, args: Any, result: Any) -> None:
        form = _form_of(result, given.pop(module), module in first_only)
        forms[module] = form if forms.get(module, form) == form else UNKNOWN

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, prepend=True))
        yield forms


def _result(form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(form, Echo):
        tensor = args[form.key] if isinstance(form.key, int) else kwargs[form.key]
        return torch.zeros_like(tensor) if form.is_zero else tensor
    return None if form is None else type(form)(_result(part, args, kwargs) for part in form)


class _Skip:
    """Stands in for one module's `forward`. In eval mode the block runs, and so fills its cache."""

    def __init__(self, module: nn.Module, form: Form) -> None:
        self.module, self.form = module, form
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        self.forward = self.replaced or partial(type(module).forward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _result(self.form, args, kwargs) if self.module.training else self.forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is a plain one, since no schedule would ever end its skipping."""
        return partial, (self.forward,)


def skip(module: nn.Module, form: Form) -> None:
    stop_skipping(module)
    vars(module)["forward"] = _Skip(module, form)


def stop_skipping(module: nn.Module) -> None:
    if isinstance(found := vars(module).get("forward"), _Skip):
        del vars(module)["forward"]
        vars(module).update({"forward": found.replaced} if found.replaced else {})
