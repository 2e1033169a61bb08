"""Argument parsing and the plugin installer, which only the command line uses."""
