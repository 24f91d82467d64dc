"""The command line, which parses options, calls the other packages and prints their reports.

It holds no logic of its own, so that whatever a command does is also a call in Python.
"""

from ctaflow.cli.process import main

__all__ = ["main"]
