"""Runs training stages, inference passes and evaluations. It knows no learner class."""
