"""Gives any Plan its devices, memory and weights, and packs each of its operations into launches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ctaflow.runtime.cuda.devices import check_links, open_devices
from ctaflow.runtime.cuda.driver import WAIT_S, Driver, out_of_memory
from ctaflow.runtime.cuda.handles import Enqueue
from ctaflow.runtime.execution.runs import Run
from ctaflow.runtime.execution.schedule import schedule
from ctaflow.runtime.launchers import LAUNCHERS
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.stages import StageOptions, Stages, load_stage
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.errors import InputError
from ctaflow.sim.ops.operation import for_kind
from ctaflow.sim.plan.plan import Plan


class Executor:
    """Everything that runs of one Plan share. Whoever holds it must wait for those runs before letting go."""

    def __init__(self, driver: Driver, plan: Plan, parameters: Parameters, options: StageOptions) -> None:
        if plan.workload.dtype != "bf16":
            raise InputError(
                f"dtype {plan.workload.dtype} can be predicted but not run: the runtime's kernels are BF16"
            )
        self.driver, self.plan, self.parameters, self._options = driver, plan, parameters, options
        self.devices = open_devices(driver, plan.devices)
        check_links(driver, plan)
        self._check_memory()
        plan.check_size()
        untiled = {name: op for name, op in plan.operations.items() if name not in plan.tiled}
        launchers = {name: for_kind(LAUNCHERS, op) for name, op in untiled.items()}

        self.buffers = Buffers(driver, plan, host_link=options.host_link)
        self._context = context = Context(driver, plan, parameters, self.buffers)
        self._binds = {name: launchers[name](context, op) for name, op in untiled.items()}
        self._loaded_stages = {name: load_stage(context, op) for name, op in plan.tiled.items()}
        self.stages = self.make_stages()

    @property
    def deadline_s(self) -> float:
        """How long the host waits for a run: longer than any CTA does, so that a stall names its tile."""
        return WAIT_S + 2 * self.stages.deadline_s

    def make_stages(self, *, trace: bool = False) -> Stages:
        options = replace(self._options, trace=trace or self._options.trace)
        return Stages(self._context, self._loaded_stages, options)

    def bind(self, tokens: int, tiled_by: Stages | None = None) -> Run:
        """Loads and allocates all that a run needs, as either could block behind a kernel that spins."""
        binds: Mapping[str, Bind] = self._binds | (tiled_by or self.stages).binds(tokens)
        steps = schedule(self.plan, tokens, self.devices)
        work: list[Sequence[Enqueue]] = []
        for step in steps:
            call = Call(step.launch.rows, tokens, [part.stream for part in step.parts])
            work.append(binds[step.launch.operation.name](call))
        return Run(self.driver, steps, work)

    def _check_memory(self) -> None:
        """Refuses at once what could never fit, before minutes go into loading it."""
        needed: Counter[int] = Counter()
        for device, size in zip(self.plan.devices, self.plan.memory_bytes(), strict=True):
            needed[device.gpu] += size
        for gpu, size in needed.items():
            if size > self.driver.gpus()[gpu].memory_bytes:
                raise out_of_memory(gpu, f"{size / 1e9:.2f} GB", self.driver.free_bytes(gpu))
