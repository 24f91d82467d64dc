"""How far a prediction can be trusted, judged by the errors that validation found on measured rows.

A System keeps one `Accuracy` record for each kind of measured row. A prediction takes the error band of its
own kind. Where that kind was never measured, it takes the widest band among the nearest kinds and says so,
because a case that nobody measured can't be known better than its parts.

`kinds` classifies cases, `matching` picks the records, `changes` tracks parameters that were set after
validation, and `assessment` puts these together and into words. `pairs` does the same for the ratio of two
strategies.
"""

from ctaflow.sim.planner.evidence.assessment import ASSUMED_BAND, Evidence, evidence

__all__ = ["ASSUMED_BAND", "Evidence", "evidence"]
