"""The acceptance test for a delivered machine: `ctaflow validate --node`.

One slow GPU or link holds back every strategy, and some faults show only under full load. So `load_test`
loads each part alone and then all at once, `judging` and `health` turn the readings into checks, and `blame`
names the part at fault. All hardware is behind the protocols in `machine`, so that tests can inject faults.
"""

from ctaflow.calibrate.node.acceptance import accept_node
from ctaflow.calibrate.node.report import NodeReport

__all__ = ["NodeReport", "accept_node"]
