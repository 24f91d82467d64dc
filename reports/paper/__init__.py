"""Redoes the experiments of Liu et al., "CTA-Pipelining" (arXiv 2607.07862), and its replication on H100.

Each experiment is written once, against a bench that either predicts or measures its cases. The published
figures are kept apart in `published`, and are only compared with.
"""
