"""Compares losses, gradients and predictions with PILOT's, for `benchmarks.rivals`."""
