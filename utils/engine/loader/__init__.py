"""Turns arrays, image files and feature tensors into batches on the device."""

from utils.engine.loader.base import Loader
from utils.engine.loader.batch import Batch, BatchFunction
from utils.engine.loader.factory import LoaderFactory
from utils.engine.loader.task_data import DataSource, LabeledImages, Task, TaskData

__all__ = [
    "Batch",
    "BatchFunction",
    "DataSource",
    "LabeledImages",
    "Loader",
    "LoaderFactory",
    "Task",
    "TaskData",
]
