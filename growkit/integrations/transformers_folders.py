"""What transformers' own loader makes of a folder: the class, its code, its adapter, the tensors it skips."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError, some
from growkit.integrations.libraries import optional
from growkit.integrations.transformers import (
    class_and_config,
    family,
    named_class,
    transformers_class,
    without_entries,
)

ADAPTER_CONFIG = "adapter_config.json"
# In the config of a saved model whose class is the user's own, and whose code is not in the folder.
OWN_CLASS = "growkit_own_class"
# Tables and counters that older versions stored, and that today's classes compute.
_OBSOLETE = re.compile(r"(inv_freq|position_ids|masked_bias|num_batches_tracked)$")
_LOCAL = re.compile(r"[/\\~.]|[A-Za-z]:")


def own_code(settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """Return the entries of the config's `auto_map` that lead to code for the model or its config."""
    entries = settings.get("auto_map")
    return {
        auto: reference
        for auto, reference in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(reference, str) and auto.startswith(("AutoModel", "AutoConfig"))
        # Two hyphens lead to another repository.
        if "--" in reference or (folder / f"{reference.rpartition('.')[0]}.py").is_file()
    }


def folder_class(
    settings: dict[str, Any], folder: Path, keys: Collection[str], trust_remote_code: bool | None
) -> tuple[Any, Any]:
    """Return the class and the config of the folder whose weights have these keys."""
    code = own_code(settings, folder)
    if code and trust_remote_code is None:
        raise CheckpointError(
            f"{folder} has code of its own ({some(sorted(set(code.values())), 2)}), and growkit runs no code "
            "unasked. If you trust it, pass --trust-remote-code, or trust_remote_code=True; for "
            "transformers' own class instead, pass --no-trust-remote-code, or trust_remote_code=False"
        )
    if code and trust_remote_code and not settings.get("quantization_config"):
        return _own_class(code, settings, folder, keys)
    if OWN_CLASS in settings:
        raise CheckpointError(
            f"{folder} was saved from a class of your own, {str(settings[OWN_CLASS])[:100]}; open it with "
            "that class's from_pretrained, and grow it in Python"
        )
    kind, config = class_and_config(settings, folder)
    if (name := named_class(settings)) != kind.__name__:
        # Old folders spell a class in another way. Any other name is that of code which is not here.
        spellings = ["", *(each.lower() for each in family(settings))]
        if not (code or name.lower() in spellings or name.endswith("WithLMHeadModel")):
            transformers_class(name)
        kind = _fitting_class(list(map(transformers_class, family(settings))), config, keys, folder)
    config.architectures = [kind.__name__]
    if getattr(config, "output_attentions", False):
        config._attn_implementation = "eager"  # noqa: SLF001  (the only one that returns them)
    return kind, config


def _own_class(
    code: dict[str, str], settings: dict[str, Any], folder: Path, keys: Collection[str]
) -> tuple[Any, Any]:
    config = optional("transformers").AutoConfig.from_pretrained(folder, trust_remote_code=True)
    load = optional("transformers.dynamic_module_utils").get_class_from_dynamic_module
    references = sorted({reference for auto, reference in code.items() if auto != "AutoConfig"})
    named = [name for name in references if name.rpartition(".")[2] == named_class(settings)]
    kinds = [load(reference, folder) for reference in named or references]
    autos = {reference: auto for auto, reference in code.items()}
    for kind, reference in zip(kinds, named or references, strict=True):
        kind.register_for_auto_class(autos[reference])  # So that `save_pretrained` copies the code.
    return _fitting_class(kinds or [class_and_config(settings, folder)[0]], config, keys, folder), config


def finish_config(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Make a written config.json name the weights' file, main dtype and class truly, and no local path."""
    settings = without_local_paths(json.loads((file := folder / "config.json").read_bytes()))
    settings |= {"architectures": [type(model).__name__], "dtype": str(dtype).removeprefix("torch.")}
    for key in (OWN_CLASS, "transformers_weights"):
        settings.pop(key, None)
    if not type(model).__module__.startswith("transformers.") and not settings.get("auto_map"):
        settings[OWN_CLASS] = type(model).__name__
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def keep_stated_dtype(source: dict[str, Any], folder: Path) -> None:
    """`from_pretrained` computes in the config's dtype, so float32 stays there whatever the weights have."""
    if (
        source.get("dtype", source.get("torch_dtype")) == "float32"
        and (file := folder / "config.json").is_file()
    ):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"dtype": "float32"}, indent=2) + "\n")


def runs_own_code(model: Any) -> bool:
    return type(model).__module__.startswith("transformers_modules.")


def without_local_paths(settings: Any) -> Any:
    """Return a config without the entries that say where on its author's disk it came from."""
    return without_entries(
        settings, lambda key, value: key.endswith(("name_or_path", "file")) and _LOCAL.match(str(value))
    )


def _fitting_class(kinds: list[Any], config: Any, keys: Collection[str], folder: Path) -> Any:
    """Choose the class whose parameters are most nearly the stored ones. A tie is refused."""
    misfits = {}
    for kind in dict.fromkeys(kinds) if len(set(kinds)) > 1 else ():
        with torch.device("meta"), Attempt(f"building {kind.__name__}"):
            model = kind(config)
            own = model.state_dict().keys()
            unfilled = [name for name, _ in model.named_parameters() if name not in keys]
            misfits[kind] = len(unfilled) + sum(key not in own for key in keys), _outside(model, keys)
    best = sorted(misfits, key=lambda kind: misfits[kind][::-1]) or kinds[:1]
    if len(tied := [kind.__name__ for kind in best if misfits.get(kind) == misfits.get(best[0])]) > 1:
        raise CheckpointError(
            f"the weights in {folder} fit {some(tied)}, and its config names no class; add the right one "
            f'to config.json, as in "architectures": ["{tied[0]}"]'
        )
    return best[0]


def _outside(model: Any, keys: Collection[str]) -> int:
    """Count the parts that only the model has, or only the file. Inside a part, keys may be renamed."""
    own = {name.partition(".")[0] for name, _ in model.named_parameters()}
    stored = {key.partition(".")[0] for key in keys}
    return len(own - stored) + len(stored - {key.partition(".")[0] for key in model.state_dict()})


def code_files(folder: Path, settings_files: Iterable[Path]) -> set[Path]:
    """Return the folder's Python files that these JSON files name, with those that they import."""
    found: set[Path] = set()
    for file in settings_files:
        with suppress(ValueError, RecursionError):
            settings = json.loads(file.read_bytes())
            # sentence-transformers' modules.json is a list.
            for entry in (
                e for e in (settings if isinstance(settings, list) else [settings]) if type(e) is dict
            ):
                text = json.dumps([entry.get(key) for key in ("auto_map", "custom_pipelines", "type")])
                found |= {folder / f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', text)}
    waiting = [file for file in found if file.is_file()]
    for file in waiting:
        text = file.read_text(errors="replace")
        modules = re.findall(r"^\s*from\s+\.(\w+)\s+import", text, re.MULTILINE)
        for names in re.findall(r"^\s*from\s+\.\s+import\s+(.*)", text, re.MULTILINE):
            modules += re.findall(r"\w+", names)
        waiting += {path for name in modules if (path := folder / f"{name}.py").is_file()} - set(waiting)
    return set(waiting)


def with_adapter(model: nn.Module, folder: Path) -> Any:
    """Wrap the model in the folder's adapter. One that does not fit it in every tensor is refused."""
    peft = optional("peft")
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise CheckpointError(f"the adapter in {folder} is a learned prompt, which is no part of the weights")
    wrapped = peft.get_peft_model(model, config)
    result = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
    if misfits := [*result.missing_keys, *result.unexpected_keys]:
        raise CheckpointError(f"the adapter in {folder} does not fit the model beside it: {some(misfits, 3)}")
    return wrapped.eval()


def skipped_keys(model: Any, keys: Collection[str], reported: Collection[str]) -> list[str]:
    """Return the stored keys of weights that the class has no place for.

    `reported` are those that the loader names. It keeps quiet about the ones that the class expects.
    """
    own = {_in_base(model, key) for key in model.state_dict()}
    buffers = {_in_base(model, name) for name, _ in model.named_buffers()}
    foreign = [key for key in keys if _in_base(model, key) not in own | buffers]
    found = {key for key in foreign if is_expected(model, key) and not block_of(model, key)}
    for name in reported if foreign else ():
        # The loader reports a key after it has renamed it.
        found.add(name if name in keys else max(foreign, key=lambda key: _likeness(key, name)))
    return sorted(key for key in found if key in foreign and not _OBSOLETE.search(key))


def _in_base(model: Any, key: str) -> str:
    return key.removeprefix(f"{model.base_model_prefix}.")


def _likeness(key: str, name: str) -> int:
    ours, theirs = key.replace(".gamma", ".weight").replace(".beta", ".bias").split("."), name.split(".")
    return len(set(ours) & set(theirs)) + sum(a == b for a, b in zip(ours[::-1], theirs[::-1], strict=False))


def is_expected(model: Any, key: str) -> bool:
    """Whether the class says that checkpoints have this tensor, though it does not use it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def list_of(model: Any, key: str) -> tuple[str, int] | None:
    """Return the path of the model's list of blocks in which a stored key lies, and its number there."""
    if match := re.match(r"(.+?)\.(\d+)\.", key):
        for path in (match[1], f"{model.base_model_prefix}.{match[1]}", _in_base(model, match[1])):
            with suppress(AttributeError):
                if isinstance(model.get_submodule(path), nn.ModuleList | nn.Sequential):
                    return path, int(match[2])
    return None


def block_of(model: Any, key: str) -> bool:
    """Whether a stored key lies in a block that the model has."""
    return bool((place := list_of(model, key)) and place[1] < len(model.get_submodule(place[0])))


def draft_layers(config: Any) -> int:
    """How many layers for drafting tokens the checkpoint numbers on from the model's own."""
    return int(getattr(config.get_text_config(), "num_nextn_predict_layers", 0) or 0)
