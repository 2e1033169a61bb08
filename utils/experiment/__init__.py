"""Turns configs into validated runs, and executes them locally or on Slurm."""
