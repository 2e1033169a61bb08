"""Serializes a learner's state, verifies it when it is loaded, and saves it inside a task."""
