"""Data set sources, train/test splits and task partitions."""
