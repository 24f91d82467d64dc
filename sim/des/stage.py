"""Simulates a tiled operation, and holds the queue, flags and stores that all its launches share."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.des.chip import KernelLane
from ctaflow.sim.des.critical_path import Milestone
from ctaflow.sim.des.ctas import Grid
from ctaflow.sim.des.queues import Scoreboard, WorkQueue
from ctaflow.sim.des.ranges import RangeFlags
from ctaflow.sim.des.stores import TileStores
from ctaflow.sim.des.world import Process, World
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.dependencies import tile_dependencies


class Stage:
    def __init__(self, world: World, op: Tiled) -> None:
        self._world, self._op, self._site = world, op, world.plan.site(op, world.system)
        self._rows = op.share.rows(world.plan.workload.rows)
        self._dependencies = dependencies = tile_dependencies(world.plan, op, world.plan.workload.rows)
        self._queue = WorkQueue(world.env, dependencies)
        self._flags = (
            RangeFlags(world.env, dependencies, op.grid_columns) if dependencies.range_ends else None
        )
        self.stores = TileStores(world, op)
        self._scoreboards: list[Scoreboard] = []
        self._lanes: dict[Hashable, KernelLane] = {}
        """The lanes by cost key, so that bands which cost the same share one."""

    def connect(self, stages: Mapping[str, "Stage"]) -> None:
        """Gives each producer a scoreboard that fills this stage's queue or raises its flags."""
        release = (self._flags or self._queue).release
        for edge in self._dependencies.in_edges:
            self._scoreboards.append(stages[edge.producer].stores.connect(edge, self._op, release))

    def run(
        self, cause: Milestone, rows: Span, resident: Callable[[Milestone], None] | None = None
    ) -> Process:
        """Runs one launch on these rows, until its last tile is signalled.

        If `resident` is given, the CTAs start as SMs come free, and it is called once all have an SM.
        """
        world, op = self._world, self._op
        if (key := op.cost_key(self._site.batch, rows)) not in self._lanes:
            cost = partial(op.tile_work, self._site, rows)
            self._lanes[key] = KernelLane(world.chips[op.device], op.device, op.stream, op.sms, cost)
        queue = self._queue if rows == self._rows else self._queue.split(op.grid_rows(rows) * op.grid_columns)
        own = rows.shifted(-self._rows.start)
        grid = Grid(world, op, own, self._lanes[key], queue, self._flags, self.stores)
        yield from grid.run_on_free_sms(cause, resident) if resident else grid.run(cause)
        if self._flags:
            self._flags.forget(range(own.start // op.tile_shape[0], ceil_div(own.stop, op.tile_shape[0])))
        yield world.until(self.stores.last_signal[0])
        return self.stores.last_signal

    def stuck(self) -> str:
        """Describes the first CTA of a stalled stage that isn't ready, and what that CTA waits for."""
        tile, group = (self._flags or self._queue).first_missing()
        row, column = divmod(tile, self._op.grid_columns)
        missing = (
            f"{n} of the tiles of {board.producer!r}"
            for board in self._scoreboards
            if (n := board.counts[group])
        )
        return (
            f"CTA {tile} (tile row {row}, column {column}) of {self._op.name!r} on device {self._op.device} "
            f"waits for {' and '.join(missing)}"
        )
