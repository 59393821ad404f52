"""Grow generated models with an example of one path only, and check all their paths on fresh inputs."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from branching import outcome, recipes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=2000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
outcomes: dict[str, str] = {}


@seed(options.seed)
@settings(
    max_examples=2 * options.count,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(recipes)
def measure(recipe):
    if len(outcomes) < options.count and repr(recipe) not in outcomes:
        found = outcomes[repr(recipe)] = outcome(recipe)
        if found != "right":
            print(found, recipe, flush=True)


measure()
print(dict(Counter(outcomes.values())))
