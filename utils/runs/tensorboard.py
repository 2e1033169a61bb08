"""Logs losses and accuracies to TensorBoard, with the trained image count as the step."""

from pathlib import Path

from utils.engine.learner import LearnerContext
from utils.runs.records import RunRecord


class TensorBoardLogger:
    def __init__(self, log_directory: Path, context: LearnerContext, record: RunRecord) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.context = context
        self.record = record
        # A resumed run purges the events after its last checkpoint.
        self.writer = SummaryWriter(
            str(log_directory), purge_step=self._count_completed_task_images() + 1, flush_secs=10
        )
        context.on_epoch = self.log_epoch

    def log_epoch(self, loss: float, learning_rate: float) -> None:
        step = self._count_completed_task_images() + self.context.trained_sample_count
        self.writer.add_scalar("train/loss", loss, step)
        self.writer.add_scalar("train/learning_rate", learning_rate, step)

    def log_task(self) -> None:
        task = self.record.tasks[-1]
        step = self._count_completed_task_images()
        self.writer.add_scalar("test/top1", task.cnn.top1, step)
        self.writer.add_scalar("test/top5", task.cnn.top5, step)
        if task.nme:
            self.writer.add_scalar("test/nme_top1", task.nme.top1, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _count_completed_task_images(self) -> int:
        return sum(task.images_trained for task in self.record.tasks)
