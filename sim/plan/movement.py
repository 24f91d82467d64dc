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
from ctaflow.sim.plan.placement import Shard, Transport, by_rows, whole

Layout = tuple[Region, ...]
"""The regions that hold a tensor: each value at least once."""

_BY_ROOTS: dict[CollectiveKind, CollectiveKind] = {"all_gather": "broadcast", "reduce_scatter": "reduce"}
"""The shares of a chunk are not the shares of all rows, so in chunks each owner of rows is a root in turn."""


class Mover:
    def __init__(self, builder: Builder, devices: tuple[Device, ...], *, multimem: bool) -> None:
        self._builder, self._devices, self._multimem = builder, devices, multimem
        self.layouts: dict[str, Layout] = {}
        self._copies: dict[str, Layout] = {}
        """Further regions, to which a tensor has been moved since it was written."""

    def hold(self, layout: Sequence[Region]) -> None:
        """Says that a tensor has just been written there."""
        name = layout[0].buffer.tensor
        self.layouts[name], self._copies[name] = tuple(layout), ()

    def bring(
        self, needs: Sequence[Region], stream: str, transport: Transport, *, for_io: bool = False
    ) -> Layout:
        """For each need, the region of one tensor that serves it."""
        name = needs[0].buffer.tensor
        held: dict[int, list[Region]] = defaultdict(list)
        for region in (*self.layouts[name], *self._copies[name]):
            held[region.device].append(region)
        wanted = tuple(_in_held_buffer(need, held[need.device]) for need in needs)
        missing = [r for r in dict.fromkeys(wanted) if not _is_held(r, held[r.device])]
        if missing and not (transport in ("collective", "rooted") and self._replicate(wanted, for_io)):
            self._copy(missing, held, stream, for_io, one_by_one=transport == "async")
        self._copies[name] += tuple(missing)
        return wanted

    def sum(self, partials: Sequence[Region], needs: Sequence[Region], stream: str, *, rooted: bool) -> None:
        """Each cut of the columns is summed among the devices that hold it, by the cheapest collective."""
        cuts: dict[Span, list[Region]] = defaultdict(list)
        for region in partials:
            cuts[region.columns].append(region)
        layout: list[Region] = []
        for ranks in cuts.values():
            kind: CollectiveKind = "all_reduce"
            scatters = _places(needs) == by_rows(rank.device for rank in ranks)
            if _places(needs) == whole([ranks[0].device]):
                kind = "reduce"
            elif scatters and (rooted or not self._builder.chunked):
                kind = "reduce_scatter"
            layout += self._collective(kind, tuple(ranks), stream, for_io=False)
        self.hold(layout)

    def sum_by_copies(self, partials: Sequence[Region]) -> None:
        """Rank i gets all partial sums for share i of the rows, each once it exists, and adds them."""
        owners = list(dict.fromkeys(region.device for region in partials))
        kept = {region.device: region for region in partials if owners[region.share.first] == region.device}
        arrived: dict[int, list[Region]] = defaultdict(list)
        for region in partials:
            if (owner := owners[region.share.first]) != region.device:
                name = f"{region.buffer.tensor} of device {region.device}"
                buffer = region.buffer._replace(tensor=name, device=owner, rows=region.share)
                arrived[owner].append(region._replace(buffer=buffer))
                self._add_copy(region, arrived[owner][-1:], "copy", for_io=False)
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
        """One exchange for all the tensors that are needed."""
        names = dict.fromkeys(need.buffer.tensor for need in needs)
        sources = tuple(region for name in names for region in self.layouts[name])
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

    def _replicate(self, wanted: Layout, for_io: bool) -> bool:
        """Puts a whole copy on every device, if that is what is wanted and one collective can do it."""
        layout, everywhere = self.layouts[wanted[0].buffer.tensor], range(len(self._devices))
        kinds: dict[tuple[Shard, ...], CollectiveKind]
        kinds = {by_rows(everywhere): "all_gather", whole([0]): "broadcast"}
        dense = all(
            region.buffer.columns == region.columns == wanted[0].columns for region in layout + wanted
        )
        if not dense or _places(wanted) != whole(everywhere) or _places(layout) not in kinds:
            return False
        stream = "collective" if self._builder.chunked else "main"
        self._collective(kinds[_places(layout)], wanted, stream, for_io)
        return True

    def _collective(self, kind: CollectiveKind, ranks: Layout, stream: str, for_io: bool) -> Layout:
        """Returns where the result lies."""
        shares = tuple(rank._replace(share=Share(i, len(ranks))) for i, rank in enumerate(ranks))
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
        """`one_by_one` makes each transfer an operation, so that its reader waits for no other."""
        name = wanted[0].buffer.tensor
        pieces: dict[tuple[Span, Share], list[Region]] = defaultdict(list)
        for region in self.layouts[name]:
            pieces[region.columns, region.share].append(region)

        targets: dict[Region, list[Region]] = defaultdict(list)
        for region in wanted:
            for (columns, share), holders in pieces.items():
                if not (columns.meets(region.columns) and share.meets(region.share)):
                    continue
                rows = share if region.share.covers(share) else region.share
                target = region.buffer.region(columns.overlap(region.columns), rows)
                in_place = any(each.buffer == target.buffer for each in holders)
                if not in_place and not any(each.covers(target) for each in held[region.device]):
                    # The holder on the device itself, or else the one with the least to send.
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
        # On a stream of its own, its kernel would wait for SMs behind the next chunk's whole GEMM.
        needs_sms = copy.is_strided and self._devices[source.device].partition and self._builder.chunked
        self._builder.add(replace(copy, stream="main") if needs_sms and stream == "copy" else copy)


def _is_held(region: Region, held: Sequence[Region]) -> bool:
    """In one piece, or as all the shares of its rows."""
    shares = {
        each.share for each in held if each.buffer == region.buffer and each.columns.covers(region.columns)
    }
    return any(share.covers(region.share) for share in shares) or any(
        sum(share.length for share in shares if share.parts == parts and share.length == 1) == parts
        for parts in {share.parts for share in shares}
    )


def _in_held_buffer(need: Region, held: Sequence[Region]) -> Region:
    """In a buffer that has some of the tensor already, if one is wide enough."""
    buffers = (region.buffer for region in held if region.buffer.columns.covers(need.columns))
    return need._replace(buffer=next(buffers, need.buffer))


def _places(regions: Sequence[Region]) -> tuple[Shard, ...]:
    return tuple(dict.fromkeys(Shard(region.device, region.share) for region in regions))
