"""sparsegrow-projected: one network, whose steps avoid the input subspaces of earlier tasks."""

from collections.abc import Callable

from growkit.recipes.methods.base import Batches
from growkit.recipes.methods.sparsegrow import SparseGrowMethod

from growkit.sparse.projected import ProjectedSparseGrow


class Projected(SparseGrowMethod):
    def make_sparse(self) -> ProjectedSparseGrow:
        config = self.config
        return ProjectedSparseGrow(
            self.model, self.setup.optimizer, softness=config.softness, seed=config.seed
        )

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task(sample())
