"""Benchmarks: run `benchmarks.speed`, `benchmarks.rivals` or `benchmarks.photos` with `--help`.

A module named `*_worker` takes measurements in a subprocess that `Workspace` starts. PILOT's
workers cannot import the toolbox, whose packages have the same names as PILOT's.
"""
