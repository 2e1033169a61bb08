"""Typed settings that all learners share. A method declares its own settings in its own file."""

from utils.engine.settings.base import Layers, StrictSettings
from utils.engine.settings.learner import LearnerSettings
from utils.engine.settings.optimizer import (
    CodaCosineSettings,
    GradientSettings,
    LrateSettings,
    OptimizerName,
    ScheduleSettings,
    SteppedSettings,
    TrainSettings,
)
from utils.engine.settings.protocol import VARIATION_KEYS, ProtocolSettings, StreamSettings
from utils.engine.settings.runtime import RuntimeSettings
from utils.engine.settings.schedule import Schedule

__all__ = [
    "VARIATION_KEYS",
    "CodaCosineSettings",
    "GradientSettings",
    "Layers",
    "LearnerSettings",
    "LrateSettings",
    "OptimizerName",
    "ProtocolSettings",
    "RuntimeSettings",
    "Schedule",
    "ScheduleSettings",
    "SteppedSettings",
    "StreamSettings",
    "StrictSettings",
    "TrainSettings",
]
