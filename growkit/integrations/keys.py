"""The keys that torch's pruning and norms, or a head with dropout, give a state_dict."""

import re
from collections import Counter
from collections.abc import Collection

from growkit.store.metadata import Tensors

# The keys that stand for a tensor N. The first has its shape.
_FORMS = {
    "prune": ("{}_orig", "{}_mask"),
    "spectral_norm": ("{}_orig", "{}_u", "{}_v"),
    "weight_norm": ("{}_v", "{}_g"),
    "parametrizations.weight_norm": ("parametrizations.{}.original1", "parametrizations.{}.original0"),
    "parametrizations.spectral_norm": tuple(
        f"parametrizations.{{}}.{end}" for end in ("original", "0._u", "0._v")
    ),
}
_DERIVED = re.compile(r"((?:.*\.)?)parametrizations\.(\w+)\.original1?|((?:.*\.)?)(\w+)_(?:orig|v)")


def reparametrised(keys: Collection[str]) -> dict[str, tuple[str, list[str]]]:
    found = {}
    for match in filter(None, map(_DERIVED.fullmatch, keys)):
        prefix, name = (part for part in match.groups() if part is not None)
        for kind, forms in _FORMS.items():
            parts = [prefix + form.format(name) for form in forms]
            if all(part in keys for part in parts):
                found[prefix + name] = kind, parts
    return found


def wrapped_heads(tensors: Tensors) -> dict[str, int]:
    """Sequentials whose only weights are one matrix, with its place in them."""
    owners = Counter(owner.rpartition(".")[0] for owner in {key.rpartition(".")[0] for key in tensors})
    matches = (re.fullmatch(r"(.+)\.([01])\.weight", key) for key, t in tensors.items() if t.ndim == 2)
    return {match[1]: int(match[2]) for match in matches if match and owners[match[1]] == 1}


def standard_keys(tensors: Tensors) -> list[Tensors]:
    """The shapes under the keys that the model had before such changes, for recognising it."""
    plain = dict(tensors)
    for name, (_, parts) in reparametrised(tensors).items():
        plain[name] = [plain.pop(part) for part in parts][0]  # noqa: RUF015
    unwrapped = dict(plain)
    for path, place in wrapped_heads(plain).items():
        for key in [key for key in plain if key.startswith(f"{path}.{place}.")]:
            unwrapped[f"{path}.{key.rpartition('.')[2]}"] = unwrapped.pop(key)
    return [plain, unwrapped]
