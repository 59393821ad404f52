"""Generated models with several paths come back right on all of them, and their new blocks can learn."""

import pytest
from branching import deepenings, outcome, step_lists, widenings, write
from hypothesis import given, settings


@pytest.mark.parametrize(
    ("recipes", "count", "share"),
    [(widenings, 25, 0.8), (deepenings, 12, 0.5), (step_lists, 5, 0.4)],
    ids=["widening", "deepening", "lists of steps, saved and loaded between"],
)
def test_no_path_comes_back_wrong_and_few_models_are_refused(recipes, count, share):
    outcomes = []

    @settings(max_examples=count)
    @given(recipes)
    def check(recipe):
        outcomes.append(outcome(recipe))
        assert outcomes[-1] not in ("wrong", "dead"), write(recipe)[0]

    check()
    assert outcomes.count("right") >= share * len(outcomes)
