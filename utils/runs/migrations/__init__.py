"""Converts the records and states of earlier format versions to the current one, in memory."""
