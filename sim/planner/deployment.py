"""Which strategies a serving engine offers today. They are the baselines for a whole model."""

from dataclasses import replace

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.planner.trial import Trial

_USABLE_MEMORY = 0.9
"""The share of a GPU that vLLM takes by default. The rest is for libraries, graphs and fragmentation."""


def is_deployed(case: Case) -> bool:
    """For a decoder's case whose settings are filled in. No engine pipelines tiles or interleaves layers."""
    return case.settings.tile is None and (case.settings.split in (None, "contiguous") or case.devices == 1)


def deployable(case: Case) -> Case | None:
    """The case with its strategy held to what engines offer, or None if its settings rule that out."""
    settings = case.settings
    if case.workload.scope == "mlp" or settings.strategy in ("pipeline", "hybrid"):
        return None
    if settings.strategy != "microbatch":
        return case
    if settings.split not in (None, "contiguous"):
        return None
    return replace(case, settings=replace(settings, split="contiguous"))


def replicated(case: Case) -> Case:
    return replace(case, settings=Settings("context"))


def no_room_to_replicate(case: Case) -> str | None:
    """Why an engine could not hold the whole decoder on every device, if that is so."""
    # The last device holds the whole cache, as one alone would. Partitions share their GPU's memory.
    fullest = replace(case, devices=case.devices if case.sms else 1, as_device=None)
    needed_gb = Trial(replicated(replace(fullest, workload=case.workload.whole_model()))).gpu_bytes / 1e9
    memory_gb = case.system.gpu.memory_gb
    if needed_gb <= _USABLE_MEMORY * memory_gb:
        return None
    return (
        f"the whole model, its cache and its buffers take {needed_gb:,.1f} GB on one GPU, "
        f"and an engine can use {_USABLE_MEMORY:.0%} of its {memory_gb:,.1f} GB"
    )
