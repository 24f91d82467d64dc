"""Gives any Plan its devices, memory and weights, and packs each of its operations into launches."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from ctaflow.runtime.cuda.devices import check_links, open_devices
from ctaflow.runtime.cuda.driver import WAIT_S, Driver, out_of_memory
from ctaflow.runtime.cuda.handles import Enqueue
from ctaflow.runtime.execution.runs import StreamRun
from ctaflow.runtime.execution.schedule import schedule
from ctaflow.runtime.launchers import LAUNCHERS
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.stages import StageOptions, Stages, load_stage
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.ops.operation import Operation, for_kind
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.launches import check_size
from ctaflow.sim.plan.memory import memory_bytes
from ctaflow.sim.plan.plan import Plan

T = TypeVar("T")


class Executor:
    """Holds the devices, buffers and weights that all runs of one Plan share.

    Its memory is freed with it, so its owner must wait for any run in flight before dropping it.
    """

    def __init__(self, driver: Driver, plan: Plan, parameters: Parameters, options: StageOptions) -> None:
        self.driver, self.plan, self.parameters, self._options = driver, plan, parameters, options
        self.devices = open_devices(driver, plan.devices)
        check_links(driver, plan)
        self._check_memory()
        check_size(plan, recorded=True)
        launchers: dict[type[Operation], Any] = {**LAUNCHERS, Tiled: load_stage}
        loaders = {name: for_kind(launchers, op) for name, op in plan.operations.items()}
        self.buffers = Buffers(driver, plan, host_link=options.host_link)
        self._context = Context(driver, plan, parameters, self.buffers)
        self._binds: dict[str, Any] = {}
        self._loaded_stages: dict[str, Any] = {}
        for name, op in self._with_progress(plan.operations.items()):
            (self._loaded_stages if name in plan.tiled else self._binds)[name] = loaders[name](
                self._context, op
            )
        self.stages = self.make_stages()

    @property
    def deadline_s(self) -> float:
        """How long the host waits for a run: longer than any CTA does, so that a stall names its tile."""
        return WAIT_S + 2 * self.stages.deadline_s

    def make_stages(self, *, trace: bool = False) -> Stages:
        options = replace(self._options, trace=trace or self._options.trace)
        return Stages(self._context, self._loaded_stages, options)

    def bind(self, tokens: int, tiled_by: Stages | None = None) -> StreamRun:
        """Prepares a run on `tokens` rows. `tiled_by` replaces the usual stages, such as by traced ones.

        It loads and allocates all that the run needs, as either could later block behind a spinning kernel.
        """
        binds: Mapping[str, Bind] = self._binds | (tiled_by or self.stages).binds(tokens)
        steps = schedule(self.plan, tokens, self.devices)
        work: list[Sequence[Enqueue]] = []
        for step in steps:
            call = Call(step.launch.rows, tokens, [part.stream for part in step.parts], step.launch.overlaps)
            work.append(binds[step.launch.operation.name](call))
        return StreamRun(self.driver, steps, work)

    def write_ids(self, ids: NDArray[Any]) -> None:
        """Writes a prompt's token ids to every device that reads them."""
        for region in self.plan.inputs:
            if (rows := region.share.rows(len(ids))).size:
                view = self.buffers.view(region, rows, len(ids))
                self.driver.write(
                    view.memory, ids[slice(*rows)].astype(np.int32), view.address - view.memory.address
                )

    def _with_progress(self, items: Collection[T]) -> Iterable[T]:
        """Wraps the items in a progress bar if their weights are read from files."""
        if not self.parameters.from_files:
            return items
        return track(items, "Loading the checkpoint", console=Console(stderr=True), transient=True)

    def _check_memory(self) -> None:
        """Refuses a plan that is larger than a GPU's whole memory, before minutes go into loading it."""
        needed: Counter[int] = Counter()
        for device, size in zip(self.plan.devices, memory_bytes(self.plan), strict=True):
            needed[device.gpu] += size
        for gpu, size in needed.items():
            if size > self.driver.gpus()[gpu].memory_bytes:
                raise out_of_memory(gpu, f"{size / 1e9:.2f} GB", self.driver.free_bytes(gpu))
