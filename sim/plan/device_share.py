"""One device's share of a Plan for several GPUs, as a Plan that one GPU can run alone."""

from collections.abc import Mapping
from dataclasses import replace

from ctaflow.sim.errors import InputError
from ctaflow.sim.plan.plan import Plan


def device_share(plan: Plan, device: int) -> Plan:
    """Its own operations, with all of the plan's devices on the first GPU.

    What it would get from others is taken to be there, and what it would send them stays in its own memory.
    Collectives are left out, as they are all link. Its results mean nothing.
    """
    own = {name for name, op in plan.operations.items() if op.devices == (device,)}
    if not own:
        raise InputError(f"device {device} has no work in this plan, so it has no share to run")

    def among_own(waits: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {name: tuple(other for other in waits[name] if other in own) for name in waits if name in own}

    phases = (p._replace(operations=tuple(op for op in p.operations if op.name in own)) for p in plan.phases)
    return replace(
        plan,
        devices=plan.devices[:1] * len(plan.devices),
        phases=tuple(phase for phase in phases if phase.operations),
        inputs=tuple(region for region in plan.inputs if region.device == device),
        outputs=(),
        after=among_own(plan.after),
        producers=among_own(plan.producers),
        cache=tuple(region for region in plan.cache if region.device == device),
    )
