"""Starts a rank. Only `Ranks` runs this module."""

from ctaflow.runtime.ranks.rank import main

main()
