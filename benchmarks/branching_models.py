"""Grow generated models with an example of one path only, and check all their paths on fresh inputs.

A run that is stopped goes on where it was. Delete its file to measure again.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import branching

# How many models of each kind are made.
COUNTS = {"widenings": 500, "deepenings": 700, "step_lists": 300}


def recipes(kind: str, count: int, number: int) -> list[dict]:
    """So many different recipes, which depend only on the seed."""
    found: dict[str, dict] = {}

    @seed(number)
    @settings(
        max_examples=8 * count,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(getattr(branching, kind))
    def collect(recipe: dict) -> None:
        found[repr(recipe)] = recipe

    collect()
    # Hypothesis makes runs of recipes that differ in one thing, so neighbours are passed over.
    return list(found.values())[:: max(len(found) // count, 1)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "generated.json")
    options = parser.parse_args()
    # For each kind, how many models had each outcome.
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for kind, count in COUNTS.items():
        outcomes = results[kind] = Counter(results.get(kind, {}))
        done = outcomes.total()
        for recipe in recipes(kind, count, options.seed)[done:] if done < count else ():
            if (found := branching.outcome(recipe)) != "right":
                print(found, recipe, sep="\n    ", flush=True)
            # Names and numbers are taken out of a reason, so that like reasons are counted together.
            outcomes[re.sub(r"\S*[\d.]\S*", "_", found.partition(";")[0])] += 1
            options.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
        print(kind, dict(Counter(found.partition(":")[0] for found in outcomes.elements())))


if __name__ == "__main__":
    main()
