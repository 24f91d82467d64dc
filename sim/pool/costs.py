"""What a step costs, for any mix of requests, from a table of the planner's models.

The models time steps of equal requests. A mixed step is reduced to the one request that has as many new
tokens and as much attention, since every other kernel only sees the rows. The analytical model fills a table
over that request's new and cached tokens, and the simulator then sets the table's level at a typical request.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ctaflow.sim import analytic
from ctaflow.sim.arrays import Floats, Ints, Quantity, ceil_div
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.decoder_spec import LatentHeads
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.serving import engine_launches
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.pool.scheduler import Chunk
from ctaflow.sim.strategies import layout_of

Cost: TypeAlias = complex
"""A step's time on rested GPUs, as the real part, and what the limit on mean power adds, as the imaginary
part.

The two are interpolated alike, and Python's complex numbers do that in half the time of a pair.
"""

_EVERY_TILE_UP_TO = 4096
"""Whole waves make the time of a short step jump from one tile of rows to the next, so each is tabulated."""
_CACHED = (0, 4096, 16_384, 65_536, 262_144)


class _Tables(NamedTuple):
    """The cost of a step, by its new tokens and then by its cached ones."""

    alone: list[list[Cost]]
    """The replica has no other work."""
    together: list[list[Cost]]
    """All the replica's groups are kept busy with other steps of that size."""


class _Choice(NamedTuple):
    """A case whose plan may run the steps that have any of these numbers of rows."""

    case: Case
    sizes: Sequence[int]


def with_batch(case: Case, rows: int, cached: int = 0, requests: int = 1) -> Case:
    """Returns the case for a step of equal requests, each with `rows` new tokens."""
    workload = replace(case.workload, tokens=cached + rows, cached=cached, requests=requests)
    return replace(case, workload=workload)


def in_one_chunk(trial: Trial, rows: int) -> Case:
    """Returns a pipeline's case with chunks or bands that hold a whole step of this many rows."""
    case, layout, tiles = trial.case, trial.layout, int(ceil_div(rows, BLOCK))
    if layout.pipelines_tiles:
        return replace(case, settings=replace(case.settings, band=tiles))
    return replace(
        case, settings=replace(case.settings, chunk_rows=tiles * BLOCK if layout.kernels else rows)
    )


class StepCosts:
    """The costs of one layout's steps, of up to `most_rows` new tokens on each of its schedulers."""

    def __init__(
        self, trial: Trial, most_rows: int, *, keeps_chunk: bool = False, is_served: bool = False
    ) -> None:
        """`trial` is the layout on a typical request, with queued launches.

        With `keeps_chunk`, every step has the trial's `chunk_rows`. If the pool `is_served`, a step takes at
        least as long as the engine's host needs to issue its launches.
        """
        self._keeps_chunk = keeps_chunk
        self._engine_us = trial.case.system.launch.engine_us if is_served else 0.0
        self._trial, workload, layout = trial, trial.case.workload, trial.layout
        self.schedulers = layout.groups if layout.between == "requests" else 1
        homes = [group for _, group in layout.homes(workload.blocks)] if layout.is_contiguous else [0]
        self.stage_shares: list[float] = (np.bincount(homes) / len(homes)).tolist()
        """Each stage's share of a step's time.

        The first has the most. Only a contiguous pipeline has more than one stage.
        """
        self.steps_in_flight = 2 if layout.is_interleaved else len(self.stage_shares)
        """An interleaved ring's first groups start a step while its last ones finish the one before."""
        self.shares_gpu = len(self.stage_shares) > 1 and trial.case.sms is not None
        """Whether the stages are partitions of one GPU, so that a step slows the others in flight."""
        self._logits_us = _logits_us(trial) if layout.is_ring else 0.0
        self._rows = sorted({*_tabulated_rows(most_rows), workload.rows})
        self._cached = sorted({*_CACHED, workload.cached})
        self._typical = self._rows.index(workload.rows), self._cached.index(workload.cached)
        self._expansion_rows = _expansion_rows(trial.case)
        self._alone = self._together = self._analyse(self._choices(1), 1)
        if self.schedulers > 1:
            self._together = self._analyse(self._choices(self.schedulers), self.schedulers)
        elif self.shares_gpu:
            self._together = self._analyse([_Choice(_side_by_side(trial, self._rows[-1]), self._rows)], 1)
        self._drains = self._drain_shares() if layout.is_interleaved else np.zeros_like(self._alone[0])
        self._typical_drains: list[float] = self._drains[:, self._typical[1]].tolist()
        self.scale(1.0, 1.0)

    def take_level_from(self, wanted: Estimate) -> None:
        """Scales the table so that the typical request takes the time and the energy that are `wanted`."""
        rested_us, energy_uj, _ = self._alone[:, *self._typical]
        self.scale(wanted.rested_us / rested_us, wanted.energy_uj / energy_uj)

    def scale(self, time_factor: float, energy_factor: float) -> None:
        """Makes the table from the analytical model's times and energies, multiplied by these factors."""
        self.logits_us = float(time_factor * self._logits_us)
        """The part of every step that only the last stage has."""
        factors = np.array([time_factor, energy_factor, 1.0])[:, None, None]
        share = 1.0 if self.shares_gpu else self.stage_shares[0]
        self._tables = _Tables(
            self._table(factors * self._alone, share),
            self._table(factors * self._together, share - self._drains),
        )

    def of_request(self, rows: int, cached: float, *, together: bool = False) -> Cost:
        """Returns the cost of a step that has a single chunk.

        With `together`, other steps of a pipeline keep its other groups busy.
        """
        return self._look_up(self._tables.together if together else self._tables.alone, rows, cached)

    def of_step(self, step: Sequence[Chunk], *, together: bool = False) -> Cost:
        """Returns the cost of one scheduler's step, while any other schedulers are idle."""
        rows, cached = self._equivalent(step)
        return self.of_request(rows, cached, together=together)

    def drain_share(self, rows: int) -> float:
        """Returns the share of a step's time that is left once an interleaved ring's first group is done."""
        return self._typical_drains[bisect_left(self._rows, rows, hi=len(self._rows) - 1)]

    def of_groups(self, steps: Sequence[Sequence[Chunk]]) -> Cost:
        """Returns the cost of the steps of all groups under data-parallel attention. Some may be empty.

        All groups wait for the slowest. The experts serve every group's tokens, so the cost lies between that
        of the slowest group alone and that of all groups as busy as it is.
        """
        alone, together = self._tables
        shapes = [self._equivalent(step) for step in steps if step]
        costs = [self._look_up(alone, *shape) for shape in shapes]
        cost, slowest = max(zip(costs, shapes, strict=True), key=lambda pair: pair[0].real)
        others = (sum(rows for rows, _ in shapes) / slowest[0] - 1) / (self.schedulers - 1)
        return cost + others * (self._look_up(together, *slowest) - cost)

    def _table(self, analysed: Floats, busy_share: Quantity) -> list[list[Cost]]:
        """Returns the costs of steps that each take up `busy_share` of their own time on a GPU."""
        (rested_us, energy_uj, host_us), trial = analysed, self._trial
        throttled_us = trial.case.system.power.throttled_us(
            Timing(duty="looped"), busy_share * rested_us, energy_uj, trial.stand_in.busy_gpus
        )
        cool_us = np.maximum(rested_us, host_us)
        hot_us = np.maximum(rested_us + throttled_us / busy_share, host_us)
        table: list[list[Cost]] = (cool_us + 1j * (hot_us - cool_us)).tolist()
        return table

    def _drain_shares(self) -> Floats:
        """Returns the share of each step in which its last band passes the layers after the first group's."""
        layout, rested_us = self._trial.layout, self._alone[0]
        groups = [group for _, group in layout.homes(self._trial.case.workload.blocks)]
        band = np.searchsorted(self._rows, np.minimum(self._rows, layout.chunk_rows or self._rows[-1]))
        shares: Floats = groups[::-1].index(0) / len(groups) * (rested_us[band] - self._logits_us) / rested_us
        return shares

    def _equivalent(self, step: Sequence[Chunk]) -> tuple[int, float]:
        """Returns the new and the cached tokens of one request whose attention is that of the whole step.

        Each chunk pays for whole tiles of queries on its past, and for a triangle on its own rows. Many short
        prompts have less attention than one long one, so their cached tokens come out negative.
        """
        if len(step) == 1:
            return step[0][2], step[0][1]
        total, scores = 0, 0.0
        for _, past, rows in step:
            total += rows
            scores += (rows + -rows % BLOCK + self._expansion_rows) * past + rows * rows / 2
        return total, (scores - total * total / 2) / (total + -total % BLOCK + self._expansion_rows)

    def _look_up(self, table: list[list[Cost]], rows: int, cached: float) -> Cost:
        """Interpolates along both axes. Past either end of the cached tokens, the nearest slope goes on."""
        all_rows, all_cached = self._rows, self._cached
        i = bisect_right(all_rows, rows, 1, len(all_rows) - 1)
        j = bisect_right(all_cached, cached, 1, len(all_cached) - 1)
        down = (rows - all_rows[i - 1]) / (all_rows[i] - all_rows[i - 1])
        across = (cached - all_cached[j - 1]) / (all_cached[j] - all_cached[j - 1])
        above, below = table[i - 1], table[i]
        left = above[j - 1] + down * (below[j - 1] - above[j - 1])
        return left + across * (above[j] + down * (below[j] - above[j]) - left)

    def _analyse(self, choices: Sequence[_Choice], requests: int) -> Floats:
        """Returns the rested time, the energy and the host's time of the fastest plan at each point."""
        cached: Ints = np.array(self._cached)
        results = np.full((len(choices), 3, len(self._rows), len(cached)), np.inf)
        for result, (case, sizes) in zip(results, choices, strict=True):
            rows: Ints = np.array(sizes)[:, None]
            stand_in = (self._trial if case is self._trial.case else Trial(case)).stand_in_for_any_rows
            each = analytic.estimate(
                stand_in, case.system, case.timing, tokens=rows + cached, cached=cached, itemised=False
            )
            host_us = self._engine_us and self._engine_us * engine_launches(stand_in, requests * rows)
            own = np.broadcast_arrays(each.rested_us, each.energy_uj, host_us)
            result[:, np.searchsorted(self._rows, sizes)] = own
        fastest = np.maximum(results[:, :1], results[:, 2:]).argmin(axis=0, keepdims=True)
        fastest[..., *self._typical] = 0
        best: Floats = np.take_along_axis(results, fastest, axis=0)[0]
        return best

    def _choices(self, requests: int) -> list[_Choice]:
        """Returns the typical request's plan, and then any that would be used for steps of other sizes.

        The typical request needs its own plan, or else the table's level would take up the gap between two.
        """
        case, layout, sizes = self._trial.case, self._trial.layout, self._rows
        if layout.kernels:  # The runtime groups its sizes in the same way.
            groups = layout_of(self._made_for(sizes[-1], requests)).sizes_by_plan(sizes)
            cases = [
                _Choice(self._made_for(own[-1], requests), own) for own in ([case.workload.rows], *groups)
            ]
        elif layout.is_contiguous:
            cases = [_Choice(in_one_chunk(self._trial, sizes[-1]), sizes)]
        else:
            cases = [_Choice(self._made_for(case.workload.rows, requests), sizes)]
        return cases + [_Choice(other, sizes) for other in self._rebalanced()]

    def _made_for(self, rows: int, requests: int) -> Case:
        """Returns the case of a step of this size. In a contiguous pipeline, each step is one chunk."""
        case = in_one_chunk(self._trial, rows) if self._trial.layout.is_contiguous else self._trial.case
        return (
            case if (rows, requests) == (case.workload.rows, 1) else with_batch(case, rows, requests=requests)
        )

    def _rebalanced(self) -> Iterator[Case]:
        """Yields the cases with which an engine would divide steps of other sizes than the typical one."""
        case, layout = self._trial.case, self._trial.layout
        if layout.sums == "overlapped" and not self._keeps_chunk:  # TokenWeave halves each step.
            for size in (512, 1024, 2048, 4096, 8192):
                yield replace(case, settings=replace(case.settings, chunk_rows=size))
        elif layout.between == "rows" and layout.groups > 1:  # Engines balance the rows of each step.
            yield from (with_batch(case, *shape) for shape in ((2048, 65_536), (16_384, 0)))


def _side_by_side(trial: Trial, rows: int) -> Case:
    """Returns the case in which each stage of a pipeline takes a step of its own through all layers.

    That is as long as a step takes to pass through the pipeline while all stages are busy.
    """
    case, groups, own = trial.case, trial.layout.groups, trial.layout.kernels
    settings = Settings("dp_attention", groups=groups, expert_split=case.settings.expert_split)
    if own:  # A step is one band, however narrow the bands are that suit a lone request.
        band = int(ceil_div(rows, BLOCK)) if trial.layout.pipelines_tiles else own.band
        settings = replace(settings, kernel="tuned", tile=own.tile, first_tile=own.first_tile, band=band)
    return replace(with_batch(case, rows, requests=groups), settings=settings)


def _logits_us(trial: Trial) -> float:
    """Returns the time that the embedding and the logits add to a step."""
    case = with_batch(trial.case, BLOCK)
    layers = replace(case, workload=replace(case.workload, scope="layer"))
    whole_us, layers_us = (Trial(each).estimate("analytic").rested_us for each in (case, layers))
    return max(float(whole_us - layers_us), 0.0)


def _tabulated_rows(most: int) -> Iterator[int]:
    """Yields both ends of each tile of rows, and for long steps four sizes in every doubling."""
    yield from (16, 32, 64)
    rows = 0
    while rows < most:
        if rows < _EVERY_TILE_UP_TO:
            yield rows + 1
        rows += BLOCK if rows < _EVERY_TILE_UP_TO else 2 ** (rows.bit_length() - 3)
        yield rows


def _expansion_rows(case: Case) -> float:
    """Latent attention expands a chunk's whole past again. Returns the queries that cost as many FLOP."""
    heads = case.workload.decoder_layers[0].attention
    if not isinstance(heads, LatentHeads):
        return 0.0
    expanded = heads.plain_dim + heads.value_dim
    return heads.kv_rank * expanded / (expanded + heads.rope_dim)
