"""Errors, limits, files, locks and code digests. This package imports no torch."""
