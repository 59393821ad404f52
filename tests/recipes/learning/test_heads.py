"""The statistics, the heads and the calibration, on Gaussian classes whose truth is known."""

import pytest
import torch
from growkit.recipes.learning import calibration, heads, held_out, measures

from growkit.sparse.feature_statistics import Statistics


def gaussians(counts, width, distance, seed):
    """Correlated features, far from the origin. The classes are the same for every seed."""
    fixed, random = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    means = torch.randn(len(counts), width, generator=fixed) * distance / (2 * width) ** 0.5
    mixing = (
        torch.eye(width) + torch.randn(width, 1, generator=fixed) @ torch.randn(1, width, generator=fixed) / 2
    )
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return (means[labels] + torch.randn(len(labels), width, generator=random)) @ mixing + 20, labels


def statistics_of(features, labels, diagonal=False):
    statistics = Statistics.empty(features.shape[1], diagonal=diagonal).with_classes(int(labels.max()) + 1)
    for rows in torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split(17):
        statistics.add(features[rows], labels[rows])
    return statistics


def test_statistics_add_up_to_those_of_all_images():
    features, labels = gaussians([200, 1, 30], 6, 3, seed=1)
    means = torch.stack([features[labels == label].double().mean(0) for label in range(3)])
    centred = features.double() - means[labels]
    statistics = statistics_of(features, labels)
    torch.testing.assert_close(statistics.means, means.float())
    torch.testing.assert_close(statistics.scatter, (centred.T @ centred).float(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(statistics_of(features, labels, True).scatter, statistics.scatter.diagonal())


@pytest.mark.parametrize("solve", [heads.discriminant, heads.ridge])
def test_correlations_are_used(solve):
    train, (features, labels) = gaussians([300] * 4, 20, 5, seed=1), gaussians([300] * 4, 20, 5, seed=2)
    plain = (heads.nearest_mean(statistics_of(*train, True))(features).argmax(1) == labels).float().mean()
    assert (solve(statistics_of(*train))(features).argmax(1) == labels).float().mean() > max(
        plain + 0.05, 0.9
    )


def test_a_class_of_two_images_is_still_chosen():
    """With its mean as it is, such a class would get almost none of its images."""
    head = heads.discriminant(statistics_of(*gaussians([200, 200, 2], 200, 7, seed=1)))
    features, labels = gaussians([200] * 3, 200, 7, seed=2)
    assert (head(features).argmax(1) == labels).view(3, -1).float().mean(1).min() > 0.7


@pytest.mark.parametrize("factor", [1e-3, 1, 50])
def test_the_temperature_undoes_a_wrong_scale(factor):
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(3000, 5, generator=random)
    labels = logits.softmax(1).multinomial(1, generator=random)[:, 0]
    assert calibration.inverse_temperature(logits * factor, labels) * factor == pytest.approx(1, rel=0.08)


def test_a_few_right_answers_are_not_certainty():
    logits = torch.tensor([[900.0, 0]] * 8)
    scale = calibration.inverse_temperature(logits, torch.zeros(8, dtype=torch.int64))
    assert (logits * scale).softmax(1)[0, 0] == pytest.approx(0.9, abs=1e-3)


def test_a_fifth_is_held_out_but_no_copy_and_no_only_image():
    labels = torch.tensor([0] * 10 + [1] + [2] * 2 + [3] * 500)
    keys = torch.arange(len(labels))
    keys[1] = keys[0]
    chosen = held_out.choose(labels, keys, classes=40).nonzero()[:, 0].tolist()
    assert chosen == [2, 3, 11, *range(13, 33)]


def test_calibration_makes_up_for_rare_classes_and_for_logits_of_unequal_spread():
    random = torch.Generator().manual_seed(0)
    true, counts = (
        torch.nn.functional.layer_norm(torch.randn(4000, 20, generator=random), (20,)) * 2,
        torch.tensor([200, 4] * 10),
    )
    labels = true.softmax(1).multinomial(1, generator=random)[:, 0]
    assert calibration.calibrate(true, labels, counts)[1:3] == (0, 0)
    assert calibration.calibrate(true + 0.5 * counts.log(), labels, counts).offset == pytest.approx(
        0.5, abs=0.1
    )
    stretched = true * torch.rand(4000, 1, generator=random).add(0.3)
    factor, _, power, spread = calibration.calibrate(stretched, labels, torch.full((20,), 50))
    assert (
        calibration.evened(stretched * factor, power, spread).softmax(1) - true.softmax(1)
    ).abs().max() < 0.05


def test_the_interval_holds_the_balanced_accuracy_of_unequal_classes():
    random, labels = (
        torch.Generator().manual_seed(0),
        torch.arange(12).repeat_interleave(torch.tensor([20, 5, 1] * 4)),
    )
    chances = torch.tensor([0.9, 0.7, 0.4] * 4)
    draws = (
        labels.where(torch.rand(len(labels), generator=random) < chances[labels], 12) for _ in range(200)
    )
    intervals = [measures.balanced_accuracy(labels, predicted)[1] for predicted in draws]
    assert sum(low < chances.mean() < high for low, high in intervals) / 200 > 0.9
    assert max(high - low for low, high in intervals) < 0.4
