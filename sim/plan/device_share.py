"""One device's share of a Plan for several GPUs, as a Plan that one GPU can run alone."""

from collections.abc import Mapping
from dataclasses import replace

from ctaflow.sim.errors import InputError
from ctaflow.sim.plan.plan import Plan


def device_share(plan: Plan, device: int) -> Plan:
    """Returns a Plan of only this device's operations, with all devices mapped onto the first GPU.

    Input from other devices is taken to be there already, and output for them stays in this GPU's memory.
    Collectives are left out, as their time is all on the links. The values that it computes mean nothing.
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
