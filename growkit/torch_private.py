"""Every use of torch's private names, so that a new release of torch is checked in one place."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.spectral_norm import SpectralNorm

Convolution = nn.modules.conv._ConvNd
RunningNorm = nn.modules.batchnorm._NormBase
PADDING_BY_SIDE = "_reversed_padding_repeated_twice"
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
# By backend and kind of operation. The public attribute of oneDNN reads one level and writes another.
get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter

# A module's own dictionaries, which the public iterators are too slow for and can't change.
Registry = Callable[[nn.Module], dict[Any, Any]]
parameters_of: Registry = attrgetter("_parameters")
buffers_of: Registry = attrgetter("_buffers")
children_of: Registry = attrgetter("_modules")
pre_hooks_of: Registry = attrgetter("_forward_pre_hooks")
load_pre_hooks_of: Registry = attrgetter("_load_state_dict_pre_hooks")
# The attribute that a module calls in place of its hooks and `forward`, and the method that runs those.
CALL, call_with_hooks = "_compiled_call_impl", attrgetter("_call_impl")
# The method by which DataParallel copies a module for another device.
REPLICATE = "_replicate_for_data_parallel"
view_base: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")


# A number for the backward pass that is under way.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def foreach(operation: str, tensors: Sequence[torch.Tensor], *args: Any) -> list[torch.Tensor]:
    """Run an operation such as "mul_" on a list of tensors, which on a GPU takes a few launches in all."""
    return getattr(torch, f"_foreach_{operation}")(tensors, *args) if tensors else []


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient's hook: call back when this pass ends, after DDP has written its averages."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def remove_forward_hooks(module: nn.Module, functions: Sequence[Any]) -> bool:
    """Remove these hooks, which have no handles in a copied module, and say if it had any."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called
    keys = [key for table in tables[:2] for key, hook in table.items() if any(hook is f for f in functions)]
    for table in tables:
        for key in keys:
            table.pop(key, None)
    return bool(keys)


def copy_registries(module: nn.Module) -> None:
    state = vars(module)
    for name in ("_parameters", "_buffers", "_modules", "_forward_hooks", "_load_state_dict_pre_hooks"):
        state[name] = state[name].copy()


def append_node(graph: fx.Graph, kind: str, target: Any, name: str, args: Any, kwargs: Any) -> fx.Node:
    """`create_node` takes three times as long, to search the arguments and to find a free name."""
    node = fx.Node(graph, f"{name}_{graph._len}", kind, target, args, kwargs)
    graph._graph_namespace._used_names.add(node.name)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def refresh_flat_weights(module: nn.RNNBase) -> None:
    module._init_flat_weights()


def compiled_original(module: nn.Module) -> nn.Module | None:
    return module._modules.get("_orig_mod")


def may_have_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def operator_of(target: Any) -> Any:
    return target._opoverload if isinstance(target, torch.library.CustomOpDef) else target


def is_operator(function: Any) -> bool:
    return type(function).__module__ == "torch._ops"


def load_current_state(model: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Without their own version numbers, some modules take the keys for those of an old release."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(versioned)


@contextmanager
def watching_modules(enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, with_kwargs=True, always_call=True) as handle,
    ):
        try:
            yield
        finally:
            # The handle leaves this entry behind, and torch.compile would warn about it ever after.
            hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)


def is_in_custom_function() -> bool:
    """Whether the `forward` of an autograd function is running, which switches forward gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def copy_gradient_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    for hook in gradient_hooks(old) if new.requires_grad and not gradient_hooks(new) else ():
        new.register_hook(hook)


comm_hooks_of: Callable[[nn.Module], list[tuple[Any, Any]]] = attrgetter("_comm_hooks")


def is_fsdp_managed(module: nn.Module) -> bool:
    """Also true of the layers inside a sharded module."""
    return "_is_fsdp_managed_module" in vars(module) or "_flat_param" in module._parameters


def builtin_comm_hook(ddp: Any) -> Any:
    """Only the log says which hook written in C++ a DistributedDataParallel has."""
    kind, _, name = ddp._get_ddp_logging_data().get("comm_hook", "").partition(".")
    return getattr(torch.distributed.BuiltinCommHookType, name) if kind == "BuiltinCommHookType" else None


def rebuild_reducer(ddp: Any, hooks: list[tuple[Any, Any]], builtin: Any) -> None:
    ddp._remove_autograd_hooks()
    del ddp.reducer
    ddp._comm_hooks, ddp._has_rebuilt_buckets, ddp._static_graph_delay_allreduce_enqueued = [], False, False
    ddp._module_parameters = [
        p for n, p in ddp.module.named_parameters() if n not in ddp.parameters_to_ignore
    ]
    parameters, are_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if builtin is not None:
        ddp._register_builtin_comm_hook(builtin)


forward_hooks_of: Registry = attrgetter("_forward_hooks")
pruned_name: Callable[[Any], str] = attrgetter("_tensor_name")


def spectral_weights(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, int, list[str]]]:
    """Yield each weight under spectral norm: its name, the axis of its rows, and the names of u and v."""
    for path, module in modules:
        prefix = f"{path}." if path else ""
        if type(module) is nn.utils.parametrizations._SpectralNorm and "_u" in module._buffers:
            yield f"{path.rpartition('.')[0]}.original", module.dim, [f"{prefix}_u", f"{prefix}_v"]
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                yield f"{prefix}{hook.name}_orig", hook.dim, [f"{prefix}{hook.name}_{end}" for end in "uv"]
