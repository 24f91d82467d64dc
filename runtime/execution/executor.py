"""Gives any Plan its devices, memory and weights, and packs each of its operations into launches."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ctaflow.runtime.cuda.devices import check_links, open_devices
from ctaflow.runtime.cuda.driver import WAIT_S, Driver, out_of_memory
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.execution.buffers import Buffers
from ctaflow.runtime.execution.runs import Run
from ctaflow.runtime.execution.schedule import Step, schedule, uses_nccl
from ctaflow.runtime.launchers import nccl, small_kernels, stages
from ctaflow.runtime.launchers.cublas import Cublas
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.operations import Collective, Copy, CublasGemm, Norm, Pointwise, Tiled, TiledGemm
from ctaflow.sim.plan.plan import Plan


class Executor:
    """Everything that runs of one Plan share. Whoever holds it must wait for those runs before letting go."""

    def __init__(
        self, driver: Driver, plan: Plan, parameters: Parameters, options: stages.StageOptions
    ) -> None:
        if plan.workload.dtype != "bf16":
            raise InputError(
                f"dtype {plan.workload.dtype} can be predicted but not run: the runtime's kernels are BF16"
            )
        self.driver, self.plan, self.parameters, self._options = driver, plan, parameters, options
        self.devices = open_devices(driver, plan.devices)
        check_links(driver, plan)
        self._check_memory()
        plan.launches()  # Refuses a plan that is past the limits, before anything is allocated.
        self.buffers = Buffers(driver, plan, host_link=options.host_link)
        self._cublas = Cublas(driver)
        self._matrices: dict[str, Matrix] = {}
        self._biases: dict[str, Memory] = {}
        self._scales: dict[str, Memory] = {}
        self._load_weights()
        self.stages = self.make_stages()

    @property
    def deadline_s(self) -> float:
        """How long the host waits for a run: longer than any CTA does, so that a stall names its tile."""
        return WAIT_S + 2 * self.stages.deadline_s

    def make_stages(self, *, trace: bool = False) -> stages.Stages:
        weights = {
            name: stages.GemmWeights(matrix, self._biases.get(name))
            for name, matrix in self._matrices.items()
        }
        options = replace(self._options, trace=trace or self._options.trace)
        return stages.Stages(self.driver, self.plan, weights, options=options)

    def bind(self, tokens: int, tiled_by: stages.Stages | None = None) -> Run:
        """Loads and allocates all that a run needs, as either could block behind a kernel that spins."""
        steps = schedule(self.plan, tokens, self.devices)
        streams = {s.launch.operation.name: s.parts[0].stream for s in steps}
        tiled = (tiled_by or self.stages).bind(tokens, self.buffers, streams)
        return Run(self.driver, steps, [self._pack(step, tokens, tiled) for step in steps])

    def _check_memory(self) -> None:
        """Refuses at once what could never fit, before minutes go into loading it."""
        needed: Counter[int] = Counter()
        for device, size in zip(self.plan.devices, self.plan.memory_bytes(), strict=True):
            needed[device.gpu] += size
        for gpu, size in needed.items():
            if size > self.driver.gpus()[gpu].memory_bytes:
                raise out_of_memory(gpu, f"{size / 1e9:.2f} GB", self.driver.free_bytes(gpu))

    def _load_weights(self) -> None:
        driver, parameters = self.driver, self.parameters
        for name, op in self.plan.operations.items():
            gpu = self.plan.devices[op.device].gpu
            if isinstance(op, CublasGemm):
                self._matrices[name] = parameters.matrix(gpu, op.layer, op.columns, op.sources[0].columns)
            if isinstance(op, TiledGemm):
                self._matrices[name] = self._packed_weights(gpu, op)
            if isinstance(op, TiledGemm | Pointwise) and op.bias:
                self._biases[name] = driver.upload(gpu, parameters.bias(op.layer, op.targets[0].columns))
            if isinstance(op, Norm):
                norm = parameters.norm(op.block)
                self._scales[name] = driver.upload(gpu, norm.scale.astype(np.float32))
                if norm.shift is not None:
                    self._biases[name] = driver.upload(gpu, norm.shift.astype(np.float32))

    def _packed_weights(self, gpu: int, op: TiledGemm) -> Matrix:
        def fetch(part: Span) -> Matrix:
            first = op.sources[0].columns.start
            return self.parameters.matrix(
                gpu, op.layer, op.columns, Span(first + part.start, first + part.stop)
            )

        return stages.pack_weights(self.driver, gpu, op, fetch)

    def _pack(self, step: Step, tokens: int, tiled: Mapping[str, Enqueue]) -> list[Enqueue]:
        op, rows, streams = step.launch.operation, step.launch.rows, [part.stream for part in step.parts]
        if isinstance(op, Tiled):
            return [tiled[op.name]]
        if isinstance(op, Collective):
            return [self._collective(op, rows, streams)]
        if isinstance(op, Copy):
            return self._copies(op, rows, tokens, streams[0])
        assert isinstance(op, CublasGemm | Pointwise | Norm), f"no launch is known for {op}"
        return [self._untiled_kernel(op, rows, streams[0])]

    def _collective(self, op: Collective, rows: Span, streams: list[Stream]) -> Enqueue:
        by_nccl = uses_nccl(self.plan, op)
        if by_nccl and op.kind in ("all_gather", "reduce_scatter"):
            # NCCL needs equal shares, so the last ones run on into the buffers' spare rows.
            rows = Span(0, rows.stop + -rows.stop % len(op.ranks))
        views = [self.buffers.view(rank, rows) for rank in op.ranks]
        if by_nccl:
            return nccl.collective(self.driver, op.kind, streams, views)
        return small_kernels.collective(self.driver, streams[0], op.kind, views)

    def _copies(self, op: Copy, rows: Span, tokens: int, stream: Stream) -> list[Enqueue]:
        view, source = self.buffers.view, op.sources[0]
        wanted = ((target, rows.overlap(target.share.rows(tokens))) for target in op.targets)
        return [
            self.driver.copy(stream, view(t, part), view(source, part)) for t, part in wanted if part.size
        ]

    def _untiled_kernel(self, op: CublasGemm | Pointwise | Norm, rows: Span, stream: Stream) -> Enqueue:
        source, *addends = (self.buffers.view(region, rows) for region in op.sources)
        target, bias = self.buffers.view(op.targets[0], rows), self._biases.get(op.name)
        if isinstance(op, CublasGemm):
            return self._cublas.gemm(stream, source, self._matrices[op.name], target)
        if isinstance(op, Pointwise):
            addend = addends[0] if addends else None
            return small_kernels.pointwise(
                self.driver, stream, target, source, activation=op.activation, bias=bias, addend=addend
            )
        kind, epsilon = self.plan.workload.norm, self.parameters.norm(op.block).epsilon
        scale = self._scales[op.name]
        return small_kernels.norm(
            self.driver, stream, target, source, kind=kind, scale=scale, shift=bias, epsilon=epsilon
        )
