"""What surrounds a strategy's MLP layers, the same for all so that they compare: io, norm and residual."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ctaflow.sim.case import Case
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Placement, Section, Shard, by_rows, whole
from ctaflow.sim.strategies.stages import lead_in

Place = Callable[[Case, Sequence[Node]], list[Section]]
"""A strategy's placement of some consecutive nodes."""


def io_shards(case: Case) -> tuple[Shard, ...]:
    """Where the input starts and the output ends. Under `native`, nowhere in particular."""
    everywhere = range(case.devices)
    ends = {
        "native": (),
        "replicated": whole(everywhere),
        "sharded": by_rows(everywhere),
        "first": whole([0]),
    }
    return ends[case.layout]


def readers_of(sections: Sequence[Section]) -> tuple[Shard, ...]:
    """Where their input is needed."""
    return tuple(dict.fromkeys(Shard(shard.device, shard.share) for shard in sections[0].placed[0].shards))


def place_blocks(case: Case, place: Place) -> Placement:
    """Each block starts and ends where `io` says. Under `native` that is with the first layer's shards."""
    home, sections, blocks = io_shards(case), list[Section](), case.workload.graph.blocks
    for block in blocks:
        ahead = lead_in(block)
        residual = block[-1:] if isinstance(block[-1], Add) else ()
        body = place(case, block[len(ahead) : len(block) - len(residual)])
        readers = readers_of(body)
        home = home or readers
        if ahead:  # Where every device has all rows, only the readers need it.
            sections.append(Section((Placed(ahead, readers if case.layout == "replicated" else home),)))
        body[0] = replace(body[0], takes_input=True)
        returns = case.layout != "native" or block is not blocks[-1]
        sections += ending_at(body, home) if returns else body
        if residual:
            sections.append(Section((Placed(residual),)))
    return Placement(home, tuple(sections))


def ending_at(sections: Sequence[Section], result: tuple[Shard, ...]) -> list[Section]:
    *earlier, last = sections
    return [*earlier, replace(last, placed=(*last.placed[:-1], replace(last.placed[-1], result=result)))]
