"""What surrounds a strategy's decoder layers, the same for all: io, the embedding and the logits."""

from dataclasses import replace

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import LAST_ROW
from ctaflow.sim.plan.placement import Placed, Placement, Section, Shard
from ctaflow.sim.strategies.block import Place, ending_at, io_shards, readers_of
from ctaflow.sim.strategies.splitting import equal_shards
from ctaflow.sim.strategies.stages import lead_in


def place_decoder(case: Case, place: Place) -> Placement:
    """`io` holds at the two ends alone. The first norm runs where the input lies, ahead of all else."""
    graph, home = case.workload.graph, io_shards(case)
    nodes = [node for block in graph.blocks for node in block]
    first = lead_in(nodes)
    body = place(case, nodes[len(first) :])
    readers = readers_of(body)
    ahead = Placed((*graph.head, *first), readers if case.layout == "replicated" else home or readers)
    sections = [Section((ahead,)), replace(body[0], takes_input=True), *body[1:]]

    if graph.tail:  # The devices of the last linear layer share the vocabulary.
        last = [placed for placed in body[-1].placed if placed.shards][-1]
        shards = equal_shards(graph.output.axis, dict.fromkeys(shard.device for shard in last.shards))
        sections.append(Section((Placed(graph.tail, tuple(s._replace(share=LAST_ROW) for s in shards)),)))
    ends = (Shard(case.devices - 1),) if graph.tail and case.layout == "sharded" else home
    return Placement(home or readers, tuple(ending_at(sections, ends)))
