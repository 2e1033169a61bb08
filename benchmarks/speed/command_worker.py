"""Runs the command line as users do, with no import before it."""

import atexit
import json
import sys

from main import launch


def send_peak_memory() -> None:
    """Send a result without values. Its import of torch must follow the command."""
    from benchmarks.ipc import send_result

    send_result({})


if __name__ == "__main__":
    atexit.register(send_peak_memory)
    sys.argv[1:] = json.loads(sys.argv[2])["argv"]
    launch()
