"""Put a growth that has been proved into effect."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from growkit.apply.copying import copy_with
from growkit.apply.optimizer import carry_optimizer
from growkit.integrations.transformers import has_config, warn_of_stock_saving
from growkit.integrations.wrappers import copy_wrapped, refresh_wrappers, unwrap
from growkit.pipeline.examples import describe_examples
from growkit.pipeline.growth import Growth, save_memory
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import Slabs, slabs_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.steps import Proof
from growkit.trace.lazy import LazyTensor
from growkit.trace.restore import restoring
from growkit.trace.tensors import is_lazy, load_lazy, named_tensors
from growkit.verify.reference import widen_example

Model = TypeVar("Model", bound=nn.Module)


def commit(model: Model, growth: Growth, optimizer: Any = None) -> Model:
    """Put a growth into effect on the model or a copy of it, and return that. Every refusal comes first.

    A model whose weights are on disk stays so, and is confirmed by whoever writes it.
    """
    core, (first, *later) = unwrap(model), growth.proofs
    parameters = dict(core.named_parameters()) if optimizer is not None else {}
    growth.check(optimizer, parameters)
    history, is_on_disk = history_of(core) or History(suggest_architecture(core)), is_lazy(core)
    grown: Any = model
    originals = None if growth.inplace else named_tensors(core)
    if not growth.inplace:
        # The copy takes the first step's tensors in place of the old ones, so that each is allocated once.
        grown, first.tensors = copy_wrapped(model, partial(copy_with, tensors=first.tensors)), {}
        first.install(core := unwrap(grown))
    if not is_on_disk:
        with restoring(core):
            if growth.inplace:
                save_memory(core)
            for proof in growth.proofs if growth.inplace else later:
                proof.install(core)
            growth.confirm(core, originals)
    new: Slabs = {}
    for proof, change in zip(growth.proofs, growth.changes, strict=True):
        if growth.inplace or proof is not first:
            _install_for_good(core, proof, is_on_disk)
        new = slabs_of(change, core, new)
        if optimizer is not None:
            old = {change.renamed(name): parameter for name, parameter in parameters.items()}
            parameters = dict(core.named_parameters())
            carry_optimizer(optimizer, old, parameters, change, core, change.source_of)
    refresh_wrappers(grown)
    _with_growth(core, history, growth, new).attach(core)
    for step in growth.steps:
        step.finish()
    # A transformers model that was widened by its config has been built from it already.
    if not (has_config(core) and all(getattr(step, "native", False) for step in growth.steps)):
        warn_of_stock_saving(core, stacklevel=4)
    return grown


def _install_for_good(model: nn.Module, proof: Proof, is_on_disk: bool) -> None:
    """Install a proof and let go of its tensors, so that a later step can free them."""
    if not is_on_disk:
        load_lazy(model, proof.tensors)
        proof.tensors = {name: t for name, t in proof.tensors.items() if not isinstance(t, LazyTensor)}
    proof.install(model)
    proof.tensors = {}


def _with_growth(model: nn.Module, history: History, growth: Growth, new: Slabs) -> History:
    examples = list(growth.examples)
    for change in growth.changes:
        examples = [widen_example(example, change) for example in examples]
    return replace(
        history,
        new=new,
        shapes={},
        plans=(*history.plans, *(proof.plan for proof in growth.proofs)),
        last_count=len(growth.proofs),
        examples=describe_examples(examples, history.examples, model),
        report=asdict(growth.report),
    )
