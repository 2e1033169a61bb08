"""Throughput, memory and storage measurements. `python -m benchmarks.speed` runs them."""
