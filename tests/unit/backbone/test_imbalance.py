"""The solved heads under classes of any sizes, on Gaussian classes with unequal spreads."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_learner, train_tasks, write_classes

from backbone.gaussian_head import GaussianHead
from backbone.imbalance import blend_class_axes, shrink_means, solve_balanced_ridge
from backbone.statistics import ClassStatistics
from models.fecam import compute_distances

CPU = torch.device("cpu")
WIDTH = 96
CLASS_COUNT = 5
TEST_SIZE = 100


def compute_statistics(features, labels, **options):
    statistics = ClassStatistics(features.shape[1], 0, CPU, **options)
    for label in labels.unique():  # each class is its own task
        statistics.add(features[labels == label], labels[labels == label])
    return statistics


def score_gaussian(features, labels, queries):
    head = GaussianHead(WIDTH, 16)
    head.solve(compute_statistics(features, labels, rank=16), max(0.2, WIDTH / len(labels)), 0.03)
    return head(queries)


def score_ridge(features, labels, queries):
    projection = torch.randn(WIDTH, 400, generator=torch.Generator().manual_seed(0))
    statistics = compute_statistics((features @ projection).relu(), labels, dtype=torch.float64)
    return (queries @ projection).relu().double() @ solve_balanced_ridge(statistics)


def score_fecam(features, labels, queries):
    statistics = compute_statistics(features, labels, rank=None, shared=False)
    return -compute_distances(queries, statistics.means, blend_class_axes(statistics), 100.0)


def score_nearest_mean(features, labels, queries):
    return F.normalize(queries) @ F.normalize(compute_statistics(features, labels).means).T


def compute_recalls(score, sizes, seed):
    """Return each class's accuracy in percent. `seed` fixes the classes and their samples."""
    generator = torch.Generator().manual_seed(seed)
    scales = 12 / torch.arange(1, WIDTH + 1).sqrt()
    means = scales * (0.7 * torch.randn(CLASS_COUNT, 1, WIDTH, generator=generator) + 0.5)
    spreads = 0.8 + 0.4 * torch.rand(CLASS_COUNT, 1, 1, generator=generator)
    samples = means + spreads * scales * torch.randn(CLASS_COUNT, 500, WIDTH, generator=generator)
    features = torch.cat([rows[:size] for rows, size in zip(samples, sizes, strict=True)])
    labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.tensor(sizes))
    predictions = score(features, labels, samples[:, -TEST_SIZE:].flatten(0, 1)).argmax(1)
    is_correct = predictions.view(CLASS_COUNT, -1) == torch.arange(CLASS_COUNT)[:, None]
    return 100 * is_correct.float().mean(1).numpy()


@pytest.mark.parametrize("score", [score_gaussian, score_ridge, score_fecam])
@pytest.mark.parametrize("case", range(4))
def test_class_of_any_size_neither_dominates_nor_vanishes(score, case):
    rng = np.random.default_rng(case)
    old_sizes = rng.integers(10, 60, CLASS_COUNT - 1).tolist()
    new_size = int(rng.integers(*[(1, 3), (3, 6), (60, 150), (300, 400)][case]))

    def compute_mean_recalls(score, sizes):
        return np.mean([compute_recalls(score, sizes, seed) for seed in range(8)], 0)

    recalls = compute_mean_recalls(score, [*old_sizes, new_size])
    with_typical_size = compute_mean_recalls(score, [*old_sizes, int(np.median(old_sizes))])
    among_equals = compute_mean_recalls(score_nearest_mean, [min(new_size, 60)] * CLASS_COUNT)
    assert recalls[:-1].mean() >= with_typical_size[:-1].mean() - 4
    assert recalls[-1] >= among_equals[-1] - 15


@pytest.mark.parametrize("sample_count", [12, 200])  # the compact and the full scatter
def test_distances_equal_those_under_the_precision_matrix(sample_count):
    torch.manual_seed(0)
    features = torch.randn(sample_count, WIDTH, dtype=torch.float64)
    statistics = compute_statistics(features, torch.arange(sample_count) % 3, dtype=torch.float64)
    precision = torch.linalg.inv(statistics.compute_covariance(0.3))
    expected = (precision * statistics.compute_covariance()).sum()
    sample_distance, distances = statistics.compute_distances(features[:4], 0.3)
    torch.testing.assert_close(sample_distance, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(distances, (features[:4] @ precision * features[:4]).sum(1))


def test_equal_sizes_and_the_largest_class_keep_their_means():
    features = torch.randn(30, WIDTH, generator=torch.Generator().manual_seed(0))
    equal = compute_statistics(features, torch.arange(30) % 3)
    equal.grow_to(5)  # empty classes do not count
    assert shrink_means(equal, 0.2).equal(equal.means)
    unequal = compute_statistics(features, (torch.arange(30) > 27).long())
    torch.testing.assert_close(shrink_means(unequal, 0.2)[0], unequal.means[0])


@pytest.mark.parametrize("name", ["ranpac", "fecam", "iprompt_plus"])
def test_learner_predicts_a_class_of_one_image(name, image_dataset, tmp_path):
    write_classes(tmp_path / "train", 6, 30)
    write_classes(tmp_path / "test", 6, 5, seed=1)
    for file in sorted((tmp_path / "train/class2").iterdir())[1:]:
        file.unlink()
    learner, data = create_learner(name, image_dataset, data_root=str(tmp_path), tuned_epoch=0)
    assert train_tasks(learner, data)["top1"] == 100
