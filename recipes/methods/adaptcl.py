"""AdaptCL (Zhao et al. 2023): SparseGrow's pruning and freezing, in a model that never grows."""

from growkit.recipes.methods.sparsegrow import SparseGrowMethod


class AdaptCL(SparseGrowMethod):
    """The settings refuse any growth for it."""
