"""Skip, in train mode, blocks whose weights make them return their input."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.torch_private import CALL, REPLICATE, call_with_hooks, forward_hooks_of, pre_hooks_of


class Echo(NamedTuple):
    """A result that is one of the arguments, or zeros like it."""

    key: int | str
    is_zero: bool


# What an identity block returns: an Echo, None, or a tuple or list of those. UNKNOWN is anything else.
Form = Any
UNKNOWN = "unknown"


def _is_same(given: torch.Tensor, result: torch.Tensor) -> bool:
    """A second norm after a first changes the last digits."""
    return (
        torch.allclose(result, given, rtol=1e-4, atol=1e-5)
        if given.is_floating_point()
        else given.equal(result)
    )


def _form_of(result: Any, arguments: dict[int | str, torch.Tensor], first_only: bool = False) -> Form:
    if type(result) in (tuple, list):
        parts = [_form_of(item, arguments) for item in result]
        if first_only:
            parts[1:] = [None if part == UNKNOWN else part for part in parts[1:]]
        return UNKNOWN if UNKNOWN in parts else type(result)(parts)
    if not isinstance(result, torch.Tensor):
        return None if result is None else UNKNOWN
    alike = {key: t for key, t in arguments.items() if (t.shape, t.dtype) == (result.shape, result.dtype)}
    same = (Echo(key, False) for key, tensor in alike.items() if _is_same(tensor, result))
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
    """Stands in for some of one module's methods. In eval mode the block runs, and so fills its cache."""

    def __init__(self, module: nn.Module, form: Form, in_eval_mode: bool, is_sharded: bool) -> None:
        self.module, self.form, self.in_eval_mode, self.is_sharded = module, form, in_eval_mode, is_sharded
        methods = {"forward": self, "__getstate__": self.plain_state, REPLICATE: self.replicate}
        methods |= {CALL: self.call_sharded} if is_sharded else {}
        self.names = list(methods)
        self.replaced = {name: value for name, value in vars(module).items() if name in methods}
        vars(module).update(methods)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or self.in_eval_mode:
            return _result(self.form, args, kwargs)
        if forward := self.replaced.get("forward"):
            return forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def call_sharded(self, *args: Any, **kwargs: Any) -> Any:
        """Pass over FSDP's two hooks, which would gather the weights. A user's hooks have to run."""
        if self.module.training and len(pre_hooks_of(self.module)) + len(forward_hooks_of(self.module)) <= 2:
            return _result(self.form, args, kwargs)
        return (self.replaced.get(CALL) or call_with_hooks(self.module))(*args, **kwargs)

    def leave(self, state: dict[str, Any]) -> None:
        for name in self.names:
            state.pop(name, None)
        state.update(self.replaced)

    def plain_state(self) -> dict[str, Any]:
        """A copy of the model is a plain one, since no schedule would ever end its skipping."""
        self.leave(state := type(self.module).__getstate__(self.module))
        return state

    def replicate(self) -> nn.Module:
        """DataParallel's replica on another device skips too, but runs with its own weights."""
        replica = getattr(type(self.module), REPLICATE)(self.module)
        self.leave(vars(replica))
        _Skip(replica, self.form, self.in_eval_mode, self.is_sharded)
        return replica


def skip(module: nn.Module, form: Form, *, in_eval_mode: bool = False, is_sharded: bool = False) -> None:
    """From now on, in train mode, the module returns what `form` says and does no work."""
    stop_skipping(module)
    _Skip(module, form, in_eval_mode, is_sharded)


def stop_skipping(module: nn.Module) -> None:
    if isinstance(found := vars(module).get("forward"), _Skip):
        found.leave(vars(module))
