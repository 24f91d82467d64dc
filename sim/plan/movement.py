"""Knows where each tensor lies, and adds the copies and collectives that bring it to where it is needed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ctaflow.sim.geometry import Share, Span
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.tensors import Axis, Tensor
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.ops.all_to_all import AllToAll
from ctaflow.sim.ops.collective import Collective, CollectiveKind
from ctaflow.sim.ops.elementwise import SumKernel
from ctaflow.sim.ops.operation import Copy
from ctaflow.sim.ops.regions import Region
from ctaflow.sim.plan.builder import Builder
from ctaflow.sim.plan.placement import Shard, Transport, whole
from ctaflow.sim.plan.striping import unfolded

Regions = tuple[Region, ...]
"""The regions that hold a tensor: each value at least once."""

_BY_ROOTS: dict[CollectiveKind, CollectiveKind] = {"all_gather": "broadcast", "reduce_scatter": "reduce"}
"""The rooted collective that replaces each of these in a chunked phase, where each owner is a root in turn.

An all-gather or a reduce-scatter would cut a chunk into other shares than the ranks hold of all rows.
"""


class Mover:
    """Tracks the regions that hold each tensor, and adds the operations that move it to the Builder."""

    def __init__(self, builder: Builder, devices: tuple[Device, ...], fold: int, *, multimem: bool) -> None:
        self._builder, self._devices, self._fold, self._multimem = builder, devices, fold, multimem
        self.holders: dict[str, Regions] = {}
        self._copies: dict[str, Regions] = {}
        """Further regions, to which a tensor has been moved since it was written."""

    def hold(self, regions: Sequence[Region]) -> None:
        """Notes that a tensor has just been written to these regions, which makes earlier copies stale."""
        name = regions[0].buffer.tensor
        self.holders[name], self._copies[name] = tuple(regions), ()

    def bring(
        self, needs: Sequence[Region], stream: str, transport: Transport, *, for_io: bool = False
    ) -> Regions:
        """Moves one tensor to wherever it is needed, and returns the region that serves each need."""
        name = needs[0].buffer.tensor
        held: dict[int, list[Region]] = defaultdict(list)
        for region in (*self.holders[name], *self._copies[name]):
            held[region.device].append(region)
        wanted = tuple(_in_held_buffer(need, held[need.device]) for need in needs)
        missing = [r for r in dict.fromkeys(wanted) if not _is_held(r, held[r.device])]
        if missing and self._lies_on_folded_ranks(name):
            self._gather_from_folded_ranks(self.holders[name][0], missing, stream)
        elif missing and not (transport in ("collective", "rooted") and self._replicate(wanted, for_io)):
            self._copy(missing, held, stream, for_io, one_by_one=transport == "async")
        self._copies[name] += tuple(missing)
        return wanted

    def sum(self, partials: Sequence[Region], needs: Sequence[Region], stream: str, *, rooted: bool) -> None:
        """Sums the partial results that have the same rows and columns, by the cheapest collective."""
        groups: dict[tuple[Span, Share], list[Region]] = defaultdict(list)
        for region in partials:
            groups[region.columns, region.share].append(region)
        regions: list[Region] = []
        for (_, share), ranks in groups.items():
            kind: CollectiveKind = "all_reduce"
            readers = _places([need for need in needs if share.covers(need.share)])
            if self._fold > 1:  # The ranks that are left out need the sum too.
                pass
            elif readers == _places(ranks[:1]):
                kind = "reduce"
            elif readers == _places(_scattered(ranks)) and (rooted or not self._builder.chunked):
                kind = "reduce_scatter"
            regions += self._collective(kind, tuple(ranks), stream, for_io=False)
        self.hold(regions)

    def sum_by_copies(self, partials: Sequence[Region]) -> None:
        """Copies each partial sum of share i of the rows to rank i once it exists, and adds them there."""
        owners = unfolded(list(dict.fromkeys(region.device for region in partials)), self._fold)
        kept = {region.device: region for region in partials if owners[region.share.first] == region.device}
        arrived: dict[int, list[Region]] = defaultdict(list)
        for region in partials:
            if (owner := owners[region.share.first]) != region.device:
                arrived[owner].append(_inbox(region, region.device, owner))
                self._add_copy(region, arrived[owner][-1:], "copy", for_io=False)
                if self._fold > 1:
                    arrived[region.device].append(_inbox(kept[region.device], owner, region.device))
                    self._builder.stand_in_for_writer(arrived[region.device][-1])
        for device, own in kept.items():
            sources = (own, *arrived[device])
            tensors = tuple(Tensor(region.buffer.tensor, Axis("", own.columns.size)) for region in sources)
            add = Add(name=f"sum {own.buffer.tensor}", inputs=tensors, outputs=tensors[:1])
            name = f"{add.name} on device {device}"
            self._builder.add(
                SumKernel(
                    name=name, device=device, sources=sources, targets=(own,), nodes=(add,), share=own.share
                )
            )
        self.hold(list(kept.values()))

    def all_to_all(self, kind: CollectiveKind, needs: Sequence[Region], experts: Experts) -> None:
        """Adds one exchange for all the tensors that are needed: to the experts, or back from them."""
        names = dict.fromkeys(need.buffer.tensor for need in needs)
        sources = tuple(region for name in names for region in self.holders[name])
        devices = sorted({region.device for region in (*sources, *needs)})
        self._builder.add(
            AllToAll(
                name=f"{'dispatch to' if kind == 'all_gather' else 'combine'} {experts.name}",
                device=devices[0],
                sources=sources,
                targets=tuple(needs),
                kind=kind,
                ranks=tuple(needs[0].buffer._replace(device=device).region() for device in devices),
                experts=experts,
            )
        )

    def _lies_on_folded_ranks(self, tensor: str) -> bool:
        """Whether a tensor's rows are sharded over a TP group of which the Plan has only the first rank."""
        return self._fold > 1 and [each.share for each in self.holders[tensor]] == [Share(0, self._fold)]

    def _gather_from_folded_ranks(self, own: Region, missing: Sequence[Region], stream: str) -> None:
        """Sends the first rank's rows to each peer in turn, and lets those copies stand for the ones it gets.

        The logits read their rows as one region, so there one copy serves all peers.
        """
        source = own._replace(share=own.share.overlap(missing[0].share)) if missing[0].meets(own) else own
        peers = [
            source._replace(buffer=source.buffer._replace(device=device))
            for device in unfolded([own.device], self._fold)[1:]
        ]
        for turn, arriving in enumerate(missing):
            self._add_copy(source, peers[turn :: len(missing)], stream, for_io=False)
            self._builder.stand_in_for_writer(arriving)

    def _replicate(self, wanted: Regions, for_io: bool) -> bool:
        """Adds all-gathers or a broadcast that fill the wanted regions. Returns False if neither fits."""
        regions = self.holders[wanted[0].buffer.tensor]
        if any(
            each.buffer.columns != each.columns or each.columns != wanted[0].columns
            for each in regions + wanted
        ):
            return False
        groups: dict[Share, list[Region]] = defaultdict(list)
        for region in wanted:
            groups[region.share].append(region)
        pieces = [piece for ranks in groups.values() for piece in _scattered(ranks)]
        gathers = _places(regions) == _places(pieces)
        broadcasts = _places(regions) == whole([0]) and _places(wanted) == whole(range(len(self._devices)))
        if not (gathers or broadcasts):
            return False
        stream = "collective" if self._builder.chunked else "main"
        for ranks in groups.values():
            self._collective("all_gather" if gathers else "broadcast", tuple(ranks), stream, for_io)
        return True

    def _collective(self, kind: CollectiveKind, ranks: Regions, stream: str, for_io: bool) -> Regions:
        """Adds a collective, and returns where its result lies."""
        shares = _scattered(ranks) if kind in _BY_ROOTS else ()
        if self._builder.chunked and kind in _BY_ROOTS:
            for root, own in enumerate(shares):
                turned = tuple(rank._replace(share=own.share) for rank in ranks[root:] + ranks[:root])
                self._collective(_BY_ROOTS[kind], turned, stream, for_io)
            return ranks if kind == "all_gather" else shares
        sources, targets = {
            "all_reduce": (ranks, ranks),
            "all_gather": (shares, ranks),
            "reduce_scatter": (ranks, shares),
            "broadcast": (ranks[:1], ranks),
            "reduce": (ranks, ranks[:1]),
        }[kind]
        self._builder.add(
            Collective(
                name=f"{kind.replace('_', '-')} {ranks[0].buffer.tensor}",
                device=ranks[0].device,
                stream=stream,
                sources=sources,
                targets=targets,
                share=ranks[0].share,
                for_io=for_io,
                kind=kind,
                ranks=ranks,
                multimem=self._multimem,
                fold=self._fold,
            )
        )
        return targets

    def _copy(
        self,
        wanted: Sequence[Region],
        held: dict[int, list[Region]],
        stream: str,
        for_io: bool,
        *,
        one_by_one: bool,
    ) -> None:
        """Adds the copies that fill the wanted regions.

        With `one_by_one` each transfer is an operation of its own, so that its reader waits for no other.
        """
        name = wanted[0].buffer.tensor
        pieces: dict[tuple[Span, Share], list[Region]] = defaultdict(list)
        for region in self.holders[name]:
            pieces[region.columns, region.share].append(region)

        targets: dict[Region, list[Region]] = defaultdict(list)
        for region in wanted:
            for (columns, share), holders in pieces.items():
                if not (columns.meets(region.columns) and share.meets(region.share)):
                    continue
                target = region.buffer.region(columns.overlap(region.columns), share.overlap(region.share))
                in_place = any(each.buffer == target.buffer for each in holders)
                if not in_place and not any(each.covers(target) for each in held[region.device]):
                    # A holder on the target's device is best, and otherwise the one with the fewest targets.
                    holder = min(holders, key=lambda h: (h.device != target.device, len(targets.get(h, ()))))
                    targets[holder._replace(columns=target.columns)].append(target)

        for index, (source, regions) in enumerate(targets.items()):
            # Senders go round the targets from different starts, so that no two meet at a port.
            ring = sorted({region.device for region in wanted})
            first = ring.index(source.device) + 1 if source.device in ring else index
            regions.sort(key=lambda target: (ring.index(target.device) - first) % len(ring))
            for each in ([region] for region in regions) if one_by_one else [regions]:
                self._add_copy(source, each, stream, for_io=for_io)

    def _add_copy(self, source: Region, targets: Sequence[Region], stream: str, *, for_io: bool) -> None:
        copy = Copy(
            name=f"copy {source.buffer.tensor} from device {source.device}",
            device=source.device,
            stream=stream,
            sources=(source,),
            targets=tuple(targets),
            share=source.share,
            for_io=for_io,
        )
        # A strided copy is a kernel. On its own stream it would wait for SMs behind the next chunk's GEMM.
        needs_sms = copy.is_strided and self._devices[source.device].partition and self._builder.chunked
        self._builder.add(replace(copy, stream="main") if needs_sms and stream == "copy" else copy)


def _inbox(partial: Region, sender: int, owner: int) -> Region:
    """Returns where the owner of a partial sum's rows receives the sender's part of that sum."""
    name = f"{partial.buffer.tensor} of device {sender}"
    return partial._replace(buffer=partial.buffer._replace(tensor=name, device=owner, rows=partial.share))


def _is_held(region: Region, held: Sequence[Region]) -> bool:
    """Whether the held regions have all of this one, either in one piece or as all the parts of its rows."""
    shares = {
        each.share for each in held if each.buffer == region.buffer and each.columns.covers(region.columns)
    }
    return any(share.covers(region.share) for share in shares) or any(
        sum(share.length for share in shares if share.parts == parts and share.length == 1) == parts
        for parts in {share.parts for share in shares}
    )


def _in_held_buffer(need: Region, held: Sequence[Region]) -> Region:
    """Returns the need within a buffer that already holds some of its tensor, if one is large enough."""
    buffers = (region.buffer for region in held)
    roomy = (each for each in buffers if each.columns.covers(need.columns) and each.rows.covers(need.share))
    return need._replace(buffer=next(roomy, need.buffer))


def _scattered(ranks: Sequence[Region]) -> Regions:
    """Returns the piece of their common rows that each rank has after a reduce-scatter."""
    pieces = ranks[0].share.pieces(len(ranks))
    return tuple(rank._replace(share=piece) for rank, piece in zip(ranks, pieces, strict=True))


def _places(regions: Sequence[Region]) -> tuple[Shard, ...]:
    """Returns the distinct devices and rows of some regions, so that two placements can be compared."""
    return tuple(dict.fromkeys(Shard(region.device, region.share) for region in regions))
