"""The base classes of methods."""

from utils.engine.learner.base import MAIN_SCORE, NME_SCORE, BaseLearner
from utils.engine.learner.context import LearnerContext
from utils.engine.learner.gradient import GradientLearner
from utils.engine.learner.query import QueryLearner
from utils.engine.learner.rehearsal import MemorySettings, RehearsalLearner, RehearsalSettings

__all__ = [
    "MAIN_SCORE",
    "NME_SCORE",
    "BaseLearner",
    "GradientLearner",
    "LearnerContext",
    "MemorySettings",
    "QueryLearner",
    "RehearsalLearner",
    "RehearsalSettings",
]
