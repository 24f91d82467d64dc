"""Supplies weights: from the caller's arrays, from checkpoints, or at random.

A launcher asks for a slice of a named weight, and gets the same values however the plan shards it.
"""
