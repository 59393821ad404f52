"""Joint training: the upper bound, which keeps all the data that it has seen."""

from growkit.recipes.methods.base import Method
from growkit.recipes.scenarios.tasks import Split


class Joint(Method):
    def training_data(self, task: int) -> Split:
        return Split.join([seen.train() for seen in self.setup.scenario.tasks[: task + 1]])
