"""AdaptCL (Zhao et al. 2023): SparseGrow's pruning and freezing, in a model that never grows."""

from typing import Any

from growkit.recipes.methods.sparsegrow import SparseGrowMethod


class AdaptCL(SparseGrowMethod):
    name = "adaptcl"
    growths = ("none",)

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return super().defaults(config) | {"growth": "none", "warmup_epochs": 0}
