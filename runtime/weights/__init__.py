"""Weights: as a caller gives them, from checkpoints or at random."""
