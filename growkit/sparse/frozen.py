"""Keep chosen entries of parameters bit-identical through the steps of every optimizer."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from growkit.torch_private import after_backward, backward_id, foreach, parameters_of

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Slot:
    """A parameter's place in its module, with the mask of its free entries."""

    def __init__(self, parameters: dict[str, nn.Parameter], name: str, free: torch.Tensor) -> None:
        self.parameters, self.name, self.free = parameters, name, free
        self.memory: tuple[Any, ...] = ()

    @property
    def parameter(self) -> nn.Parameter:
        return self.parameters[self.name]

    def prepare(self, batched: bool) -> None:
        """Make the views and masks that a step needs, again if the parameter has moved."""
        values = self.parameter
        if self.memory != (memory := (values.data_ptr(), values.dtype, values.stride())):
            # As integers, since a NaN times zero is a NaN, and a negative zero plus zero loses its sign.
            self.memory, self.bits = memory, values.detach().view(_INTEGERS[values.itemsize])
            self.free = torch.empty_like(values, dtype=torch.bool).copy_(self.free)
            self.free_bits = self.free.to(self.bits.dtype if batched else torch.bool)
            self.frozen_bits = self.free.logical_not().to(self.free_bits)
            self.free_values = self.free.to(values.dtype if batched else torch.bool)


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
        self.batched, self.slots, self._hooks, self._backward = batched, [], [], -1
        # For each step under way, the slots that it may change and their values. One step may run another.
        self._steps: list[list[tuple[_Slot, torch.Tensor]]] = []
        for name, mask in frozen.items():
            path, _, leaf = name.rpartition(".")
            self.slots.append(slot := _Slot(parameters_of(model.get_submodule(path)), leaf, ~mask))
            if slot.parameter.requires_grad:
                hook = partial(_on_gradient, weakref.ref(self), weakref.ref(slot))
                self._hooks.append(slot.parameter.register_post_accumulate_grad_hook(hook))
        _active().add(self)

    def close(self) -> None:
        """Let every entry move again."""
        _active().discard(self)
        for hook in self._hooks:
            hook.remove()

    def _gradient_arrived(self, slot: _Slot) -> None:
        if not self.batched:
            self._mask_gradients([slot])
        elif self._backward != backward_id():
            self._backward = backward_id()
            after_backward(partial(self._mask_gradients, self.slots))

    @torch.no_grad()
    def _mask_gradients(self, slots: list[_Slot]) -> None:
        pairs = [(slot, g) for slot in slots if (g := slot.parameter.grad) is not None and not g.is_sparse]
        for slot, _ in pairs:
            slot.prepare(self.batched)
        foreach("mul_", [gradient for _, gradient in pairs], [slot.free_values for slot, _ in pairs])

    def begin_step(self, parameters: set[int] | None = None) -> None:
        """Note the values of the parameters with these ids, or of all."""
        slots = [slot for slot in self.slots if parameters is None or id(slot.parameter) in parameters]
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
