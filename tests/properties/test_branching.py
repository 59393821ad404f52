"""Generated models with several paths come back right on all of them."""

from branching import outcome, recipes, write
from hypothesis import given, settings


def test_no_path_comes_back_wrong_and_few_models_are_refused():
    outcomes = []

    @settings(max_examples=60)
    @given(recipes)
    def check(recipe):
        outcomes.append(outcome(recipe))
        assert outcomes[-1] != "wrong", write(recipe)[0]

    check()
    assert outcomes.count("right") > 0.85 * len(outcomes)
