"""Places what surrounds the layers, in the same way for every layout so that their times compare.

For an MLP that is each block's input, norm and residual. For a decoder it is the embedding and the logits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ctaflow.sim.case import Io
from ctaflow.sim.geometry import ALL_ROWS, Span, last_tokens
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.plan.placement import Placed, PlacedSection, Placement, Shard, by_rows, whole
from ctaflow.sim.strategies.layout import Layout
from ctaflow.sim.strategies.splitting import equal_shards
from ctaflow.sim.strategies.units import lead_in

PlaceNodes = Callable[[Sequence[Node]], list[PlacedSection]]


def around_blocks(workload: Workload, layout: Layout, io: Io, place: PlaceNodes) -> Placement:
    """Places an MLP's blocks, each of which starts and ends where `io` says.

    Under `native` a block starts on the shards of its first layer. `place` places the linear layers.
    """
    home, sections, blocks = _io_shards(layout, io), list[PlacedSection](), workload.graph.blocks
    for block in blocks:
        ahead = lead_in(block)
        residual = block[-1:] if isinstance(block[-1], Add) else ()
        body = place(block[len(ahead) : len(block) - len(residual)])
        readers = _readers_of(body)
        home = home or readers
        if ahead:  # Where every device has all rows, only the readers need to take the norm.
            sections.append(PlacedSection((Placed(ahead, readers if io == "replicated" else home),)))
        body[0] = replace(body[0], takes_input=True)
        returns = io != "native" or block is not blocks[-1]
        sections += _ending_at(body, home) if returns else body
        if residual:
            sections.append(PlacedSection((Placed(residual),)))
    return Placement(home, tuple(sections))


def around_decoder(
    workload: Workload, layout: Layout, io: Io, place: PlaceNodes, slots: int | None = None
) -> Placement:
    """Places a decoder: the embedding and the first norm, the layers by `place`, and the logits.

    `io` holds only at the decoder's two ends. The first norm runs where the input lies, ahead of all else.
    With `slots`, there are logits for that many requests, which may end at any rows.
    """
    graph, home = workload.graph, _io_shards(layout, io)
    nodes = [node for block in graph.blocks for node in block]
    first = lead_in(nodes)
    body = place(nodes[len(first) :])
    readers = _readers_of(body)
    ahead = Placed((*graph.head, *first), readers if io == "replicated" else home or readers)
    sections, ends = [PlacedSection((ahead,)), replace(body[0], takes_input=True), *body[1:]], home
    if graph.tail:
        last = [placed for placed in body[-1].placed if placed.shards][-1]
        devices = list(dict.fromkeys(shard.device for shard in last.shards))
        every_request = last_tokens(Span(0, count := slots or workload.requests), count)
        shards = _logits_shards(workload, layout, devices)
        if slots:
            columns = equal_shards(graph.output.axis, devices)
            shards = (shard._replace(share=every_request, history=ALL_ROWS) for shard in columns)
        sections.append(PlacedSection((Placed(graph.tail, tuple(shards)),)))
        ends = tuple(Shard(shard.device, every_request) for shard in (home[-1:] if io == "sharded" else home))
    return Placement(home or readers, tuple(_ending_at(sections, ends)))


def _logits_shards(workload: Workload, layout: Layout, devices: Sequence[int]) -> Iterator[Shard]:
    """Yields the shards of the logits, which divide the vocabulary among `devices`.

    A lone request's last token is sent to all of them. In a batch, each group picks the last tokens out of
    its own rows.
    """
    vocabulary, batch = workload.graph.output.axis, workload.batch
    if batch.requests == 1:
        yield from (s._replace(share=last_tokens(Span(0, 1), 1)) for s in equal_shards(vocabulary, devices))
        return
    for group, rows in enumerate(layout.rows):
        ending = Span(*(edge // batch.new_tokens for edge in rows.own.rows(batch.rows)))
        own = [each for each in devices if layout.between == "layers" or each // layout.size == group]
        for shard in equal_shards(vocabulary, own) if ending.size else ():
            yield shard._replace(share=last_tokens(ending, batch.requests), history=rows.own)


def _io_shards(layout: Layout, io: Io) -> tuple[Shard, ...]:
    """Returns where the input starts and the output ends, or no shards under `native`."""
    everywhere = range(layout.devices)
    ends = {
        "native": (),
        "replicated": whole(everywhere),
        "sharded": by_rows(everywhere),
        "first": whole([0]),
    }
    return ends[io]


def _readers_of(sections: Sequence[PlacedSection]) -> tuple[Shard, ...]:
    """Returns the devices that read the sections' input, each with the rows that it reads."""
    return tuple(dict.fromkeys(Shard(shard.device, shard.share) for shard in sections[0].placed[0].shards))


def _ending_at(sections: Sequence[PlacedSection], result: tuple[Shard, ...]) -> list[PlacedSection]:
    """Returns the sections with their last node's output wanted at `result`."""
    *earlier, last = sections
    return [*earlier, replace(last, placed=(*last.placed[:-1], replace(last.placed[-1], result=result)))]
