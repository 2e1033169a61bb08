"""Tests for the few-shot and long-tailed protocols."""

from data_helpers import create_index_data_manager, list_training_samples


def list_class_sizes(**overrides):
    data = create_index_data_manager(**overrides)
    return [data.getlen(label) for label in range(5)]


def test_shots_limit_training_images_after_first_task():
    assert list_class_sizes(shots=2) == [16, 16, 16, 2, 2]
    data = create_index_data_manager(shots=2)
    assert list(map(len, list_training_samples(data))) == [48, 2, 2]
    assert len(data.get_dataset([3, 4], "train", "train")) == 4  # the source of exemplars
    assert [len(data.get_task(task).test[1]) for task in range(3)] == [48, 16, 16]


def test_imbalance_reduces_class_sizes_geometrically():
    assert list_class_sizes(imbalance=16.0) == [16, 8, 4, 2, 1]
    shuffled_sizes = list_class_sizes(imbalance=16.0, imbalance_shuffled=True)
    assert shuffled_sizes != sorted(shuffled_sizes, reverse=True) == [16, 8, 4, 2, 1]
    assert min(list_class_sizes(imbalance=1000.0)) == 1
    assert not create_index_data_manager(imbalance=2.0).protocol.resolved_balance


def test_order_seed_selects_samples_independently_of_training_seed():
    def select_samples(**seeds):
        return list_training_samples(create_index_data_manager(shots=2, **seeds))

    expected = select_samples(seed=7)
    assert select_samples(seed=1, order_seed=7) == expected
    assert select_samples(seed=2, order_seed=7) == expected
    assert select_samples(seed=1) != expected
