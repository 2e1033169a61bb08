"""Defines `Model`, which predicts with, evaluates, extends and exports a trained run."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from utils.data.files import list_images
from utils.data.folders import read_classes
from utils.data.image_set import match_names
from utils.engine.device import translate_oom_error
from utils.engine.learner import BaseLearner
from utils.engine.loader import Batch
from utils.engine.loader.base import Sampling
from utils.engine.loader.files import FileLoader
from utils.engine.training.inference import run_inference
from utils.experiment.config import to_json_values
from utils.experiment.extension import plan_extension
from utils.experiment.jobs import TrainFunction
from utils.runs.records import RESULTS_FILE_NAME, Results
from utils.runs.stored import StoredRun
from utils.system.errors import PartialFailure, UserError, format_truncated_list
from utils.system.extras import require_packages
from utils.trained.evaluation import Evaluation
from utils.trained.export import export_model

log = logging.getLogger("iprompt")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    image: str | Image
    """The file's path, or the PIL image that was given."""
    label: str
    confidence: float


class Model:
    """A trained run, as returned by `iprompt.load`."""

    def __init__(self, run: StoredRun, settings: Mapping[str, Any], train: TrainFunction) -> None:
        self._run = run
        self._settings = dict(settings)
        self._train = train
        self._learner: BaseLearner | None = None

    def __repr__(self) -> str:
        return f"<{self._run.record.title} of {len(self.class_names)} classes, {self.directory}>"

    @property
    def directory(self) -> Path:
        return self._run.directory

    @property
    def results(self) -> Results:
        return self._run.results

    @property
    def class_names(self) -> list[str]:
        return self._run.class_names

    def load_learner(self) -> BaseLearner:
        """Return the learner. The first call loads it and verifies it against the stored logits."""
        self._learner = self._learner or self._run.load_learner(self._settings)
        return self._learner

    def predict(self, images: PathLike | Image | Iterable[PathLike | Image]) -> list[Prediction]:
        """Return a prediction for each file, PIL image and image in a directory, in input order.

        If some are unreadable, raise a `PartialFailure` whose `result` has the other predictions.
        """
        inputs = [images] if isinstance(images, str | os.PathLike | Image) else images
        all_images: list[str | Image] = []
        for image in inputs:
            all_images += (
                [image] if isinstance(image, Image) else list_images([Path(image).expanduser()])
            )
        return self._predict_images(all_images) if all_images else []

    def evaluate(self, folder: PathLike) -> Evaluation:
        """Score the images in `folder`, which has one subdirectory for each class to evaluate."""
        layout = read_classes(Path(folder).expanduser())
        names = layout.class_names
        images = layout.images
        for note in layout.notes:
            log.warning("%s", note)
        matched_names = match_names(names, self.class_names)
        if unknown_names := [name for name in names if name not in matched_names]:
            raise UserError(
                f"{folder} has classes that the model lacks: {format_truncated_list(unknown_names)}"
            )
        try:
            predicted_names = [
                prediction.label for prediction in self._predict_images(images.data.tolist())
            ]
        except PartialFailure as error:
            raise UserError(str(error)) from None
        return Evaluation.from_predictions(
            [matched_names[names[label]] for label in images.labels], predicted_names
        )

    def extend(self, folder: PathLike, /, *, fresh: bool = False, **settings: Any) -> "Model":
        """Train a new run on the classes in `folder` and switch to it. The old run is unchanged."""
        run = plan_extension(
            self._run, Path(folder).expanduser(), self._settings | to_json_values(settings)
        )
        (directory,) = self._train([run], fresh, False)
        if (directory / RESULTS_FILE_NAME).exists():  # other hosts may lack the directory
            self._run = StoredRun.find(directory)
            self._learner = None
        return self

    def export(self, file: PathLike) -> None:
        """Write the model as ONNX or as a `torch.export` program, by the suffix of `file`."""
        path = Path(file).expanduser()
        if path.suffix.lower() not in (".onnx", ".pt2"):
            raise UserError(f"{file} should end in .onnx, or in .pt2 for a torch.export program")
        if path.suffix.lower() == ".onnx":
            require_packages("ONNX", "onnx", "onnxscript")
        cpu_learner = self._run.load_learner(
            self._settings | {"device": "cpu", "precision": "fp32"}
        )
        export_model(cpu_learner, self.class_names, path)

    @translate_oom_error()
    def _predict_images(self, images: Sequence[str | Image]) -> list[Prediction]:
        learner = self.load_learner()
        names = self.class_names

        def compute_top_prediction(batch: Batch) -> Tensor:
            return torch.stack(learner.compute_probabilities(batch).max(1), dim=1)

        loader_factory = learner.get_context().loader_factory
        paths = np.fromiter(images, object)
        loader = FileLoader(loader_factory, paths, np.zeros(len(images)), Sampling(), 0)
        decode_errors: dict[int, str] = {}
        loader.decode_errors = decode_errors
        predictions = [
            Prediction(images[index], names[int(label)], confidence)
            for index, (confidence, label) in enumerate(
                run_inference(compute_top_prediction, loader).tolist()
            )
            if index not in decode_errors
        ]
        if decode_errors:
            messages = format_truncated_list(
                [decode_errors[index] for index in sorted(decode_errors)]
            )
            raise PartialFailure(
                f"{len(decode_errors)} of {len(images)} images are unreadable: {messages}",
                predictions,
            )
        return predictions
