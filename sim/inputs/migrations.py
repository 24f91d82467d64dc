"""Brings what earlier releases stored up to date as it is read, so that no other code knows older forms.

To rename a parameter or to drop a numeric one, add a line to a table below. Profiles, `--set`, case tables
and studies all look their keys up through `typed.find_parameter`, which consults these tables.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim.hardware.records import EVERY_ROW

RENAMED: dict[str, str] = {}
"""Today's key for each parameter that had another one in a release."""
DROPPED: dict[str, str] = {"cudnn.padding_share": "cuDNN's attention now runs without a padding mask"}
"""For each parameter that a release had and the models no longer use, the reason, as a note gives it."""


def migrated_records(records: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a profile's records, which are its entries other than parameters, in today's form."""
    records = dict(records)
    if (measured := records.get("measured")) and measured.fitted_shapes and not measured.fitted_rows:
        # The first profiles listed the shapes that their fit saw, but not the rows.
        records["measured"] = replace(measured, fitted_rows=EVERY_ROW)
    if "correlations" in records:
        records["correlations"] = tuple(
            replace(each, key=RENAMED.get(each.key, each.key)) for each in records["correlations"]
        )
    if "validated_values" in records:
        pairs = (pair.partition("=") for pair in records["validated_values"].split())
        records["validated_values"] = " ".join(f"{RENAMED.get(key, key)}={value}" for key, _, value in pairs)
    return records
