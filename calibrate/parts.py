"""Predicts rows that time only part of a workload: attention, experts, or a GEMM with its collective.

A part is predicted by building the whole plan and keeping only the part's operations. Such a row therefore
tests the same costs that ordinary predictions use.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ctaflow.sim import analytic, des
from ctaflow.sim.arrays import Quantity
from ctaflow.sim.case import Case
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.graph.decoder_spec import Decoder, DecoderLayer, DenseMlp, ExpertMlp, GroupedHeads
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import make_plan

Part = Literal["attention", "experts", "ag_gemm", "gemm_rs"]
"""The parts that a row can time.

`ag_gemm` is an all-gather followed by a column-parallel GEMM. `gemm_rs` is a row-parallel GEMM, which is
sharded along K, followed by a reduce-scatter.
"""


@dataclass(frozen=True)
class PartTrial:
    """Runs either model on the plan of a part, with the interface that `Trial` has for a whole case."""

    case: Case
    plan: Plan

    @property
    def plans(self) -> tuple[Plan, ...]:
        return (self.plan,)

    def analyse(self, system: System, *, tokens: Quantity | None = None) -> Estimate:
        return analytic.estimate(self.plan, system, self.case.timing, tokens=tokens, itemised=False)

    def latency_us(self, engine: str) -> float:
        system = self.case.system
        estimate = (
            des.simulate(self.plan, system, self.case.timing) if engine == "des" else self.analyse(system)
        )
        return float(estimate.latency_us)


def trial_of(case: Case, part: Part | None) -> Trial | PartTrial:
    """Returns the trial of `part` of a case, or of the whole case. The case's settings must be filled in."""
    return Trial(case) if part is None else PartTrial(case, _PLANS[part](case))


def attention_layer(tokens: int, heads: int, kv_heads: int, head_dim: int, window: int | None) -> Workload:
    """Returns a one-layer workload with the given attention. Its MLP is a placeholder that is never timed."""
    hidden = heads * head_dim
    attention = GroupedHeads(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=None, scale=head_dim**-0.5, window=window
    )
    return _one_layer(tokens, hidden, DecoderLayer(attention, DenseMlp(width=hidden, activation="none")))


def experts_layer(tokens: int, hidden: int, experts: ExpertMlp) -> Workload:
    """Returns a one-layer workload with the given experts. Its attention is a placeholder, never timed."""
    attention = GroupedHeads(heads=1, kv_heads=1, head_dim=128, rope=None, scale=1.0)
    return _one_layer(tokens, hidden, DecoderLayer(attention, experts))


def _one_layer(tokens: int, hidden: int, layer: DecoderLayer) -> Workload:
    decoder = Decoder(family="", hidden=hidden, vocabulary=hidden, tied=True, layers=(layer,), epsilon=1e-5)
    return Workload(tokens, (hidden,) * 3, scope="layer", decoder=decoder)


def _attention(case: Case) -> Plan:
    plan = make_plan(case)
    return _only(plan, [op for op in plan.operations.values() if op.node(Attention)])


def _experts(case: Case) -> Plan:
    plan = make_plan(case)
    return _only(plan, [next(op for op in plan.operations.values() if op.node(Experts))])


def _gather_and_gemm(case: Case) -> Plan:
    k, n = case.workload.dims
    plan, first_half, _ = _halves(case, (k, n, k))
    return _only(plan, first_half)


def _gemm_and_scatter(case: Case) -> Plan:
    k, n = case.workload.dims
    plan, _, second_half = _halves(case, (n, k, n))
    return _only(plan, second_half)


def _halves(case: Case, dims: tuple[int, ...]) -> tuple[Plan, list[Operation], list[Operation]]:
    """Plans a two-layer MLP on sharded rows, and splits the plan where the second GEMM starts.

    Returns the plan, the operations before that GEMM, and the operations from that GEMM on.
    """
    plan = make_plan(replace(case, workload=replace(case.workload, dims=dims), io="sharded"))
    ops = list(plan.operations.values())
    second = next(index for index, op in enumerate(ops) if any(node.is_partial for node in op.nodes))
    return plan, ops[:second], ops[second:]


def _only(plan: Plan, operations: list[Operation]) -> Plan:
    """Returns the plan reduced to `operations`, without their dependencies on any other operation."""
    kept = {op.name for op in operations}
    phases = (p._replace(operations=tuple(op for op in p.operations if op.name in kept)) for p in plan.phases)
    return replace(
        plan,
        phases=tuple(phase for phase in phases if phase.operations),
        after={name: tuple(other for other in plan.after[name] if other in kept) for name in kept},
        producers=dict.fromkeys(kept, ()),
    )


_PLANS: Mapping[Part, Callable[[Case], Plan]] = {
    "attention": _attention,
    "experts": _experts,
    "ag_gemm": _gather_and_gemm,
    "gemm_rs": _gemm_and_scatter,
}
