"""Keep chosen entries of parameters bit-identical through the steps of every optimizer."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from growkit.errors import RequestError
from growkit.integrations.fsdp import is_sharded, sharded_like
from growkit.torch_private import after_backward, backward_id, foreach, parameters_of

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


class _Slot:
    """A parameter's place in its module, with the mask of its free entries.

    `fully_shard` and `load_state_dict(assign=True)` put other parameters in that place, and the mask follows.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], name: str, free: torch.Tensor) -> None:
        self.parameters, self.name, self.free = parameters, name, free
        self.bound: Callable[[], Any] = lambda: None
        self.hook: Any = None
        self.memory: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.parameters, self.name, self.free)

    def follow(self, hook: Callable[[torch.Tensor], None]) -> bool:
        """Hook the parameter that is in the place now, and say whether it had no hook."""
        parameter = self.parameters[self.name] if self.name in self.parameters else self.bound()
        if parameter is not self.bound():
            self.unhook()
            self.bound = weakref.ref(parameter) if parameter is not None else lambda: None
        if is_unhooked := self.hook is None and parameter is not None and parameter.requires_grad:
            self.hook = parameter.register_post_accumulate_grad_hook(hook)
        return is_unhooked

    def unhook(self) -> None:
        if self.hook is not None:
            self.hook.remove()
        self.hook, self.memory = None, ()

    def prepare(self, batched: bool) -> None:
        """Make the views and masks that a step needs, again if the parameter has moved."""
        values = _local(parameter := self.bound())
        if self.memory == (memory := (values.data_ptr(), values.dtype, values.stride(), values.shape)):
            return
        if parameter.shape != self.free.shape:
            raise RequestError(
                f"a {self.name} of shape {list(self.free.shape)} was frozen in part, and now has the shape "
                f"{list(parameter.shape)}; freeze a model after resizing it, and shard it with fully_shard"
            )
        free = _local(sharded_like(self.free, parameter)) if is_sharded(parameter) else self.free
        free = torch.empty_like(values, dtype=torch.bool).copy_(free)
        self.memory, self.free = memory, self.free.cpu() if is_sharded(parameter) else free
        self.free_values = free.to(values.dtype if batched else torch.bool)
        if values.is_complex():
            values, free = torch.view_as_real(values), free[..., None]
        # As integers, since a NaN times zero is a NaN, and a negative zero plus zero loses its sign.
        self.bits = values.detach().view(_INTEGERS[values.itemsize])
        self.free_bits = free.to(self.bits.dtype if batched else torch.bool)
        self.frozen_bits = free.logical_not().to(self.free_bits)


class FrozenEntries:
    """Zeroes the gradients of frozen entries, and undoes what an optimizer's step does to them.

    Zero gradients keep clipping right, but weight decay and momentum move a weight anyway. The values that
    return are those from just before the step, so weights that are loaded or edited between steps stay.
    It acts until `close`, or until nothing refers to it.

    Args:
        frozen: By parameter name, a mask that is true where an entry is frozen.
        batched: Take the same few operations for any number of parameters, with masks in their dtypes.
            Otherwise masks take two bytes an entry, and each gradient is masked as soon as it is there.
    """

    def __init__(self, model: nn.Module, frozen: Mapping[str, torch.Tensor], batched: bool = False) -> None:
        places = [(*name.rpartition("."), mask) for name, mask in frozen.items()]
        slots = [
            _Slot(parameters_of(model.get_submodule(path)), leaf, ~mask) for path, _, leaf, mask in places
        ]
        self.__setstate__((slots, batched))

    def __getstate__(self) -> tuple[list[_Slot], bool]:
        return self.slots, self.batched

    def __setstate__(self, state: tuple[list[_Slot], bool]) -> None:
        """A copy acts on the copied parameters."""
        (self.slots, self.batched), self._backward = state, -1
        # For each step under way, the slots that it may change and their values. One step may run another.
        self._steps: list[list[tuple[_Slot, torch.Tensor]]] = []
        self._hooks = [partial(_on_gradient, weakref.ref(self), weakref.ref(slot)) for slot in self.slots]
        self._follow()
        _active().add(self)

    def _follow(self) -> list[_Slot]:
        return [slot for slot, hook in zip(self.slots, self._hooks, strict=True) if slot.follow(hook)]

    def close(self) -> None:
        """Let every entry move again."""
        _active().discard(self)
        for slot in self.slots:
            slot.unhook()

    def _gradient_arrived(self, slot: _Slot) -> None:
        if not self.batched:
            self._mask_gradients([slot])
        elif self._backward != backward_id():
            self._backward = backward_id()
            after_backward(partial(self._mask_gradients, self.slots))

    @torch.no_grad()
    def _mask_gradients(self, slots: list[_Slot]) -> None:
        pairs = [
            (slot, g)
            for slot in slots
            if (g := getattr(slot.bound(), "grad", None)) is not None and not g.is_sparse
        ]
        for slot, _ in pairs:
            slot.prepare(self.batched)
        foreach("mul_", [_local(gradient) for _, gradient in pairs], [slot.free_values for slot, _ in pairs])

    @torch.no_grad()
    def begin_step(self, parameters: set[int] | None = None) -> None:
        """Note the values of the parameters with these ids, or of all."""
        unhooked = self._follow()
        slots = [slot for slot in self.slots if parameters is None or id(slot.bound()) in parameters]
        self._mask_gradients([slot for slot in unhooked if slot in slots])
        for slot in slots:
            slot.prepare(self.batched)
        old = foreach("mul", [slot.bits for slot in slots], [slot.frozen_bits for slot in slots])
        self._steps.append(list(zip(slots, old, strict=True)))

    def put_back(self) -> None:
        """Return the frozen entries to their values at the start of the step."""
        if self._steps and self._steps[-1]:
            (slots, old), self._steps[-1] = zip(*self._steps[-1], strict=True), []
            bits = [slot.bits for slot in slots]
            foreach("mul_", bits, [slot.free_bits for slot in slots])
            foreach("add_", bits, old)

    def end_step(self) -> None:
        self.put_back()
        del self._steps[-1:]

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Undo what the block does to frozen entries, as for an optimizer's step."""
        self.begin_step()
        try:
            yield
        finally:
            self.end_step()


def _on_gradient(frozen: Any, slot: Any, _: torch.Tensor) -> None:
    """Takes weak references, since a parameter's hook would keep the masks alive as long as the parameter."""
    if frozen() is not None:
        frozen()._gradient_arrived(slot())  # noqa: SLF001


@cache
def _active() -> weakref.WeakSet[FrozenEntries]:
    """Those that act. They watch all optimizers, since Trainer and Lightning make theirs later."""
    active: weakref.WeakSet[FrozenEntries] = weakref.WeakSet()

    def before_step(optimizer: Any, *_: Any) -> None:
        ids = {id(p) for group in optimizer.param_groups for p in group["params"]} if active else set()
        for frozen in list(active):
            frozen.begin_step(ids)

    def after_step(*_: Any) -> None:
        for frozen in list(active):
            frozen.end_step()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    return active
