"""Computes, prints and saves a model's accuracy on labelled images."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Self

from utils.report.table import Cell, Column, Table, escape_csv_formula
from utils.system.output_files import write_output_files

MAX_PRINTED_CONFUSIONS = 10


@dataclass(frozen=True)
class Evaluation:
    """The result of `Model.evaluate`. Accuracies are percentages."""

    accuracy: float
    class_accuracy: dict[str, float]
    images: dict[str, int]
    """The image count of each class."""
    confusions: list[tuple[str, str, int]]
    """Tuples of true class, predicted class and count, most frequent first."""

    @classmethod
    def from_predictions(cls, targets: Sequence[str], predictions: Sequence[str]) -> Self:
        """Compare the class names in `predictions` with those in `targets`."""
        image_counts = Counter(targets)
        pair_counts = Counter(zip(targets, predictions, strict=True))
        return cls(
            round(100 * sum(pair_counts[name, name] for name in image_counts) / len(targets), 2),
            {
                name: round(100 * pair_counts[name, name] / count, 2)
                for name, count in image_counts.items()
            },
            dict(image_counts),
            [
                (true_class, predicted_class, count)
                for (true_class, predicted_class), count in pair_counts.most_common()
                if true_class != predicted_class
            ],
        )

    @property
    def mean_class_accuracy(self) -> float:
        return round(fmean(self.class_accuracy.values()), 2)

    def create_tables(self) -> list[Table]:
        """Return the table of class accuracies and, if there are any, that of confusions."""
        title = (
            f"Accuracy on {sum(self.images.values())} images: {self.accuracy:.2f}%; "
            f"mean over classes: {self.mean_class_accuracy:.2f}%"
        )
        class_rows = [
            (name, [Cell(str(self.images[name])), Cell(f"{accuracy:.2f}")])
            for name, accuracy in self.class_accuracy.items()
        ]
        confusion_rows = [
            (f"{true_class} as {predicted_class}", [Cell(str(count))])
            for true_class, predicted_class, count in self.confusions
        ]
        tables = [
            Table(title, [Column("Images"), Column("Accuracy")], class_rows, label="Class"),
            Table(
                "Commonest confusions",
                [Column("Images")],
                confusion_rows[:MAX_PRINTED_CONFUSIONS],
                label="",
            ),
        ]
        return [table for table in tables if table.rows]

    def save(self, folder: str | PathLike[str]) -> None:
        """Write classes.csv, confusions.csv and confusions.png to the directory `folder`."""
        from utils.report.confusions import plot_confusion_matrix
        from utils.report.figures import render_figure

        class_rows = [
            [escape_csv_formula(class_name), self.images[class_name], accuracy]
            for class_name, accuracy in self.class_accuracy.items()
        ]
        confusion_rows = [
            [escape_csv_formula(true_class), escape_csv_formula(predicted_class), count]
            for true_class, predicted_class, count in self.confusions
        ]
        files = {
            "classes.csv": _encode_csv(["class", "images", "accuracy"], class_rows),
            "confusions.csv": _encode_csv(["class", "predicted", "images"], confusion_rows),
            "confusions.png": render_figure(
                plot_confusion_matrix(self.images, self.confusions), "png"
            ),
        }
        write_output_files(Path(folder).expanduser(), files)

    def __str__(self) -> str:
        return "\n\n".join(table.to_text() for table in self.create_tables())

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self.create_tables())


def _encode_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([header, *rows])
    return buffer.getvalue().encode("utf-8-sig", "backslashreplace")
