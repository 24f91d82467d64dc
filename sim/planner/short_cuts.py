"""Which short stacks stand for a deep one, and how their estimates add up to its own.

Equal layers cost the same, so a model runs two stacks, and what the longer adds is counted many times over.
Where layers go round a ring of devices, the critical path has two kinds of step. In a *lap*, one device works
through all bands of a layer. In a *hop*, the last band passes through one layer.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import lcm
from typing import NamedTuple

from ctaflow.sim.analytic import SAMPLE_LAYERS, Ring
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.graph.decoder_spec import DecoderLayer, ExpertMlp
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.strategies import make_plan, strategy_of
from ctaflow.sim.strategies.context import CONTEXT
from ctaflow.sim.strategies.ring import homes_of

_SETTLING_LAYERS = 6
"""Bands that enter a ring together hinder one another, so the first hops are up to a tenth slower."""
_WIDE_RING = 8
"""Groups. Past this, going twice round the ring takes too many layers."""
_LAP_LAYERS = 6
"""In the two stacks that give a lap, on a ring of two."""
_SPREADING_EFFORT = 3
"""Times the usual layers. A short stack is up to a third too slow where devices spread out."""
_OVERTAKING_TOLERANCE = 0.005
"""A pair of stacks is deep enough once it is this close to the whole, as a share of the latency."""
_TRIFLING_HOPS = 0.1
"""Where hops are less than this share of the latency, the first can stand for all."""


class Stack(NamedTuple):
    """The first layers or blocks of a case, on a ring of so many groups of devices."""

    layers: int
    groups: int

    def of(self, case: Case) -> Case:
        if self.layers != case.workload.blocks:
            case = replace(case, workload=replace(case.workload, blocks=self.layers))
        if self.groups == (groups := ring_size(case)):
            return case
        settings = replace(case.settings, groups=case.settings.groups and self.groups)
        return replace(case, devices=case.devices // groups * self.groups, settings=settings)


Run = Callable[[Stack], Estimate]
"""A model. It is asked for one stack several times."""


@dataclass(frozen=True)
class ShortCut:
    """None at all: the model runs the whole."""

    layers: int
    groups: int

    @property
    def stacks(self) -> list[Stack]:
        """All that it may run."""
        return [Stack(self.layers, self.groups)]

    def estimate(self, run: Run) -> Estimate:
        """As if rested."""
        return run(self.stacks[0])


@dataclass(frozen=True)
class Repeated(ShortCut):
    """Two stacks on all devices, which differ by the `period` after which layers and placement repeat."""

    shorter: int
    period: int

    @property
    def stacks(self) -> list[Stack]:
        return [Stack(self.shorter, self.groups), Stack(self.shorter + self.period, self.groups)]

    @property
    def repeats(self) -> int:
        return (self.layers - self.shorter) // self.period - 1

    def estimate(self, run: Run) -> Estimate:
        shorter, longer = map(run, self.stacks)
        return longer.extended((longer - shorter) * self.repeats)


@dataclass(frozen=True)
class Interleaved(ShortCut):
    """Hops from two stacks that go round the ring once at most, and laps from two that differ by a round."""

    hops: tuple[Stack, Stack]
    laps: tuple[Stack, Stack]

    @property
    def stacks(self) -> list[Stack]:
        return list(dict.fromkeys((*self.hops, *self.laps)))

    def estimate(self, run: Run) -> Estimate:
        (fewer, _), (more, _) = self.hops
        shorter, longer = map(run, self.hops)
        laps, rest = divmod(self.layers - 1, self.groups)
        hop = (longer - shorter) * (1 / (more - fewer))
        round_us = self.groups * hop.rested_us
        if round_us > shorter.rested_us - (fewer - 1) * hop.rested_us:
            lap = shorter.steady_state()  # It is shorter than a round of hops, so it only names the terms.
        else:
            lap = run(self.laps[1]) - run(self.laps[0])
        # Where bands are too few to fill the ring, each lap waits for them to come round.
        waits = laps * self.groups * max(1 - lap.rested_us / round_us, 0.0)
        return longer.extended(lap * laps, hop * (rest + 1 - more + waits))


def ring_size(case: Case) -> int:
    return strategy_of(case).period(case) if case.workload.decoder else 1


def sampled_ring(case: Case) -> Ring | None:
    """For the analytical model, if the case has a ring that three of its groups can stand for."""
    groups, workload = ring_size(case), case.workload
    if not (workload.decoder and _are_apart(case) and groups >= SAMPLE_LAYERS < workload.blocks):
        return None
    layers = workload.decoder_layers
    kinds: dict[DecoderLayer, int] = {}
    turns: dict[tuple[int, int], list[int]] = defaultdict(list)
    for layer, home in zip(layers, homes_of(case, len(layers), groups), strict=True):
        turns[home].append(kinds.setdefault(layer, len(kinds)))
    if case.settings.split == "contiguous":  # So few layers lie alike under both splits.
        case = replace(case, settings=replace(case.settings, split="interleaved"))
    samples = (replace(case, workload=_sample(workload, layer)) for layer in kinds)
    return Ring(tuple(map(_sample_plan, samples)), tuple(map(tuple, turns.values())), groups)


def _sample(workload: Workload, layer: DecoderLayer) -> Workload:
    assert workload.decoder is not None
    routing = workload.routing if isinstance(layer.mlp, ExpertMlp) else "even"
    decoder = replace(workload.decoder, layers=(layer,))
    return replace(workload, decoder=decoder, blocks=SAMPLE_LAYERS, routing=routing)


_sample_plan = lru_cache(maxsize=32)(make_plan)


def without_ring(case: Case, most_layers: int) -> ShortCut:
    """Chunks and devices that run ahead take some layers to find their pace, and later ones add nothing."""
    whole = ShortCut(case.workload.blocks, 1)
    if whole.layers <= most_layers and _may_drift(case):
        return whole
    if whole.layers <= _SPREADING_EFFORT * most_layers and _spreads_out(case):
        return whole
    return repeated(case, min(most_layers // 3, (2 * _SETTLING_LAYERS + 3) * _pattern(case)[1]))


def for_simulation(case: Case, idle_share: float, most_layers: int) -> ShortCut:
    """It simulates more than so many layers only where no fewer would do.

    `idle_share` is about how much of the latency the busiest device spends waiting for bands.
    """
    layers, groups = case.workload.blocks, ring_size(case)
    is_filled = idle_share * ceil_div(layers, groups) < 1 - idle_share
    fewest_layers = 1 if is_filled else _SETTLING_LAYERS
    if case.settings.split == "contiguous" and 2 * most_layers >= groups:
        # A device with one layer hands nothing to itself, which matters where layers are small.
        fewest_layers = max(fewest_layers, 2 * groups)
    pair = repeated(case, most_layers, fewest_layers)
    is_uniform = groups > 2 and _pattern(case) == (0, 1) and _are_apart(case)
    if layers <= max(most_layers, _SETTLING_LAYERS) or case.settings.split == "contiguous" or not is_uniform:
        return pair
    if groups < pair.stacks[0].layers and sum(stack.layers for stack in pair.stacks) <= most_layers:
        return pair
    if is_filled:
        longer = max(3, most_layers - _LAP_LAYERS) if idle_share < _TRIFLING_HOPS else layers
        return _interleaved(case, 2, min(longer, groups, _WIDE_RING, layers))
    if groups <= _WIDE_RING:
        return pair
    longer = min(max(most_layers // 2, _SETTLING_LAYERS), groups, layers)
    return _interleaved(case, 2 * longer // 3, longer)


def repeated(case: Case, most_layers: int = 0, fewest_layers: int = 1) -> ShortCut:
    """The deepest pair of stacks with no more than so many layers together, or else the shortest pair."""
    layers, groups = case.workload.blocks, ring_size(case)
    lead, pattern = _pattern(case)
    period, whole = lcm(pattern, groups), ShortCut(layers, groups)
    is_contiguous = case.settings.split == "contiguous" and groups > 1
    if layers <= most_layers or (is_contiguous and (lead, pattern) != (0, 1)):
        return whole
    if lead and case.workload.scope == "layer":  # A shorter stack would start past the leading layers.
        return whole
    # Some devices have no layer in a short stack, and so no share to time, nor a hop to the next.
    least = max(lead + fewest_layers, groups if is_contiguous or case.as_device is not None else 1)
    depths = range(least + (layers - least) % period, layers, period)
    shorter = max((d for d in depths if 2 * d + period <= most_layers), default=depths.start)
    return Repeated(layers, groups, shorter, period) if 2 * shorter + period < layers else whole


def past_overtaking(pair: Repeated, run: Run, most_layers: int) -> ShortCut:
    """A device that is dealt the slower layers may become the last to finish only after several laps.

    So this deepens the pair until a quicker model, `run`, gets the same from it as from the whole.
    """
    whole = ShortCut(pair.layers, pair.groups)
    whole_us = whole.estimate(run).rested_us
    while abs(pair.estimate(run).rested_us / whole_us - 1) > _OVERTAKING_TOLERANCE:
        deeper = replace(pair, shorter=pair.shorter + pair.period)
        layers = sum(stack.layers for stack in deeper.stacks)
        if min(layers, pair.layers) > most_layers:
            break
        if layers >= pair.layers:
            return whole
        pair = deeper
    return pair


def _are_apart(case: Case) -> bool:
    """Whether all groups of devices are alike, and share neither a GPU nor the host's time."""
    shares = case.sms is not None or case.timing.launch == "eager"
    return not shares and case.system.node.straggler_speed == 1 and case.as_device is None


def _may_drift(case: Case) -> bool:
    """Whether a decoder's devices differ, or slow one another, so that their pace changes for many layers."""
    has_uneven_shards, has_stages = case.devices.bit_count() > 1, case.settings.split is not None
    return bool(case.workload.decoder) and (has_uneven_shards or has_stages or not _are_apart(case))


def _spreads_out(case: Case) -> bool:
    """Whether many devices send keys and values onward. The first run ahead, which frees the links."""
    return (
        bool(case.workload.decoder) and case.settings.strategy == CONTEXT.name and case.devices > _WIDE_RING
    )


def _interleaved(case: Case, shorter: int, longer: int) -> Interleaved:
    """A ring of two gives the laps if the strategy places two layers on it as it does on the whole ring."""
    groups, place = ring_size(case), strategy_of(case).place
    small, wide = Stack(2, 2).of(case), Stack(2, groups).of(case)
    nodes = [node for block in wide.workload.graph.blocks for node in block][1:]
    alike = ring_size(small) == 2 and place(small, nodes) == place(wide, nodes)
    laps = (Stack(2, 2), Stack(4, 2)) if alike else (Stack(2, groups), Stack(2 + groups, groups))
    # Only io would tell two layers on a ring of two from two on the whole ring.
    first = laps[0] if shorter == 2 and case.layout == "native" else Stack(shorter, groups)
    return Interleaved(case.workload.blocks, groups, (first, Stack(longer, groups)), laps)


def _pattern(case: Case) -> tuple[int, int]:
    """How many layers lead, and after how many the others repeat."""
    if not (layers := case.workload.decoder_layers):
        return 0, 1
    count = case.workload.blocks
    patterns = ((lead, total - lead) for total in range(1, count + 1) for lead in range(total))
    return next((i, p) for i, p in patterns if layers[i : count - p] == layers[i + p :])
