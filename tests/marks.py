"""Splits a test's cases between every run and `pytest -m exhaustive`."""

import pytest


def sampled(cases, every):
    """Marks all cases as exhaustive, except the first of each `every`. A tuple is several arguments."""
    return [
        pytest.param(
            *(case if type(case) is tuple else (case,)), marks=pytest.mark.exhaustive if index % every else ()
        )
        for index, case in enumerate(cases)
    ]
