import shutil

import pytest


@pytest.fixture
def dataset_copy(image_dataset, tmp_path):
    """Return a writable copy of `image_dataset`."""
    return shutil.copytree(image_dataset, tmp_path / "copy")
