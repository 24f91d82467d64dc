"""Every node on the first device, by the vendor's libraries."""

from collections.abc import Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, whole
from ctaflow.sim.strategies.strategy import Strategy


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    return [Section((Placed(tuple(nodes), whole([0])),), transport="collective")]


SINGLE = Strategy("single", place)
