"""A chain of kernels that all run at once, each storing its tiles where the next one reads them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import Buffer, Span
from ctaflow.sim.graph.workload import UserKernel
from ctaflow.sim.hardware.kernels import cluster_size, runs_alone
from ctaflow.sim.operations import Tiled, TiledGemm, UserStage
from ctaflow.sim.strategies.block import Block
from ctaflow.sim.strategies.builder import Layout
from ctaflow.sim.strategies.movement import Place, whole
from ctaflow.sim.strategies.splitting import Piece, Stage, assign, share_sms


@dataclass(frozen=True)
class Step:
    """Some columns of a layer, or a user's kernel on that layer's output."""

    layer: int
    columns: Span
    user: UserKernel | None = None
    partial: bool = False
    """Whether it sums over a shard of K only, so that the bias must wait for the all-reduce."""


class TiledChain:
    """Places `steps` on `devices` at once, so that `readers` is known before `add` gets the input."""

    def __init__(self, block: Block, steps: Sequence[Step], devices: Sequence[int]) -> None:
        self._block, self._steps = block, steps
        self._settings = block.case.settings
        self._sms = block.case.placement[0].sms
        depths = [block.workload.layers[steps[0].layer].inputs, *(step.columns.size for step in steps)]
        self._stages = [self._stage(step, depth) for step, depth in zip(steps, depths, strict=False)]
        self._pieces = assign(self._stages, devices, self._sms, self._settings.split or "layers")

    @property
    def readers(self) -> list[int]:
        """The devices that need the chain's input."""
        return [piece.device for piece in self._pieces[0]]

    def add(self, source: Layout, places: Sequence[Place] = ()) -> Layout:
        """Adds the kernels. The output goes straight to `places`, or stays where it is computed."""
        sources = {region.device: region for region in source}
        shares = self._share_devices()
        for index, (step, pieces) in enumerate(zip(self._steps, self._pieces, strict=True)):
            last = index == len(self._steps) - 1
            homes = places if last else whole(piece.device for piece in self._pieces[index + 1])
            tensor = self._tensor(index)
            held = tuple(Buffer(tensor, home.device, step.columns).region(share=home.share) for home in homes)
            for piece in pieces:
                targets = tuple(region.buffer.region(piece.columns, region.share) for region in held)
                sms = shares.get((index, piece.device))
                op = self._operation(
                    step,
                    piece,
                    stream=f"stage {index}" if sms else "main",
                    sms=sms or self._sms,
                    sources=(sources[piece.device],),
                    targets=targets or (Buffer(tensor, *piece).region(),),
                    for_io=last and bool(places),
                )
                self._block.builder.add(op)
            sources = {region.device: region for region in held}
        return held or tuple(Buffer(tensor, *piece).region() for piece in pieces)

    @property
    def _can_use_ranges(self) -> bool:
        """A consumer that starts by K ranges polls many flags, which is dear across the host's link."""
        case = self._block.case
        return case.sms is None or case.system.link.between_partitions != "host"

    def _tensor(self, index: int) -> str:
        step, later = self._steps[index], self._steps[index + 1 : index + 2]
        if later and later[0].user:
            return f"{later[0].user.name} {index + 1} input"
        return self._block.tensor(step.layer)

    def _stage(self, step: Step, depth: int) -> Stage:
        """Work is counted in FLOP, and a user's kernel by the FLOP that an SM could do in its time."""
        tokens, system = self._block.workload.tokens, self._block.case.system
        if user := step.user:
            width = user.tile_columns or step.columns.size
            tiles = ceil_div(tokens, user.tile_rows) * ceil_div(step.columns.size, width)
            flop_per_us = system.gpu.flop_per_cycle * system.power.top_clock_ghz * 1e3
            return Stage(step.columns, tiles * user.cta_us * flop_per_us, width, divisible=False)
        projections = self._block.workload.layers[step.layer].projections
        flop = 2.0 * tokens * depth * step.columns.size * projections
        return Stage(step.columns, flop, self._block.tile(step.layer).n // projections)

    def _share_devices(self) -> dict[tuple[int, int], int]:
        """SMs by stage and device, for stages that run side by side on a device. Others take turns."""
        if self._settings.kernel == "classical":
            return {}  # One tile a CTA leaves no way to hold a kernel to some of the SMs.
        if len(self._steps) == 2 and not self._steps[1].user:
            # The first waits for nothing and nothing waits for the second, so turns cost no time. Each then
            # has whole waves, whose tiles share more of what they read.
            return {}
        works: dict[int, dict[int, float]] = defaultdict(dict)
        for index, (stage, pieces) in enumerate(zip(self._stages, self._pieces, strict=True)):
            for piece in pieces:
                works[piece.device][index] = stage.work * piece.columns.size / stage.columns.size
        shares: dict[tuple[int, int], int] = {}
        for device, by_stage in works.items():
            if len(by_stage) > 1 and (counts := share_sms(list(by_stage.values()), self._sms)):
                shares |= {(index, device): count for index, count in zip(by_stage, counts, strict=True)}
        return shares

    def _operation(self, step: Step, piece: Piece, *, sms: int, **fields: Any) -> Tiled:
        kernel = self._settings.kernel or "tuned"
        fields |= {
            "device": piece.device,
            "kernel": kernel,
            "band": self._settings.band,
            "release": self._settings.release,
        }
        if step.user:
            return UserStage(
                name=f"{step.user.name} on device {piece.device}", user=step.user, sms=sms, **fields
            )
        layer = self._block.workload.layers[step.layer]
        tile = self._block.tile(step.layer)
        rows, columns = self._block.workload.tokens, piece.columns.size * layer.projections
        waves = ceil_div(rows, tile.m) * ceil_div(columns, tile.n) / sms
        # Lone CTAs would break up the pairs of a stage beside them.
        alone = sms == self._sms and runs_alone(tile, waves)
        cluster = 1 if alone else min(cluster_size(self._block.case.system.gpu.architecture, kernel), sms)
        return TiledGemm(
            name=f"layer {step.layer} on device {piece.device}",
            layer=step.layer,
            columns=piece.columns,
            gated=layer.projections > 1,
            tile=tile,
            cluster=cluster,
            sms=sms - sms % cluster,
            bias=layer.bias and not step.partial,
            activation=layer.activation,
            starts_by_ranges=self._can_use_ranges and kernel == "tuned",
            **fields,
        )
