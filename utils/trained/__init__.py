"""Prediction, evaluation, extension and export of a trained run."""
