"""Reads and writes a run's directory: records, checkpoints and logs."""
