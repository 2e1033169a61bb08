"""Tests for `DataManager`."""

from utils.data_manager import DataManager


def test_labels_are_indices_into_class_order(image_dataset):
    data = DataManager("folder", True, 1993, 2, 2, {"data_root": str(image_dataset)})
    assert data.class_order != sorted(data.class_order)
    paths, labels, _ = data.get_dataset([1, 2], "test", "test", ret_data=True)
    assert labels.tolist() == [1, 1, 1, 2, 2, 2]
    for path, label in zip(paths, labels, strict=True):
        assert f"class{data.class_order[label]}" == data.class_names[label] in path
    assert data.getlen(1) == 7
    assert len(data.get_dataset([], "train", "train", appendent=(paths, labels))) == 6
