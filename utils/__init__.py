"""Configs, data, the training engine, run storage and reports."""
