"""What surrounds a strategy's layers, the same for all to keep comparisons fair: io, norm and residual."""

from collections.abc import Callable, Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Buffer, Region, Span
from ctaflow.sim.hardware.kernels import PLAIN_TILE, Tile
from ctaflow.sim.operations import Norm, Pointwise
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.strategies.builder import Builder, Layout
from ctaflow.sim.strategies.movement import Place, gather, sharded, whole


class Block:
    """One block of the workload, as a strategy sees it."""

    def __init__(self, builder: Builder, index: int, source: Layout) -> None:
        self.builder = builder
        self.case = builder.case
        self.workload = builder.case.workload
        self.index = index
        self.source = source
        self.layers = range(index * self.workload.depth, (index + 1) * self.workload.depth)

    def input(self, readers: Sequence[int]) -> Layout:
        """The first layer's input, normed where it lies. With `native` io that is with its readers."""
        if not self.source:
            self.source = _input_at(self.case, whole(readers))
        if self.workload.norm == "none":
            return self.source
        regions = self.source
        if self.case.layout == "replicated":  # Each reader has all rows, so the other copies aren't needed.
            regions = tuple(region for region in regions if region.device in readers)
        self.builder.begin_phase()
        return tuple(map(self._norm, regions))

    @property
    def output_places(self) -> tuple[Place, ...]:
        """Where the output must end; nowhere in particular if empty. Known once `input` has been called."""
        if self.case.layout == "native" and self.index == self.workload.blocks - 1:
            return ()
        return tuple(Place(region.device, region.share) for region in self.source)

    def columns(self, layer: int) -> Span:
        return Span(0, self.workload.layers[layer].outputs)

    def tile(self, layer: int) -> Tile:
        settings, is_first = self.case.settings, (layer - self.layers.start) % 2 == 0
        return (settings.first_tile if is_first else None) or settings.tile or PLAIN_TILE

    def tensor(self, layer: int) -> str:
        """Blocks reuse their tensors. Outputs alternate, as the next block reads one as its residual."""
        if layer == self.layers[-1]:
            return "output" if (self.workload.blocks - self.index) % 2 else "stream"
        return f"hidden {layer - self.layers.start}"

    def finish(self, output: Layout) -> Layout:
        """Brings the output to its places, within the strategy's last phase, and adds the residual."""
        if self.output_places:
            output = gather(self.builder, output, self.output_places, for_io=True, stream="output")
        if self.workload.residual:
            self._add_residual(output)
        return output

    def _norm(self, source: Region) -> Region:
        target = Buffer("normed", source.device, source.columns).region(share=source.share)
        name = f"norm {self.index} on device {source.device}"
        self.builder.add(
            Norm(name=name, device=source.device, sources=(source,), targets=(target,), block=self.index)
        )
        return target

    def _add_residual(self, output: Layout) -> None:
        self.builder.begin_phase()
        places = [Place(region.device, region.share) for region in output]
        # A stream of its own lets the transfer run beside the layers.
        residuals = gather(self.builder, self.source, places, stream="residual")
        for region, residual in zip(output, residuals, strict=True):
            self.builder.add(
                Pointwise(
                    name=f"residual {self.index} on device {region.device}",
                    device=region.device,
                    sources=(region, residual.buffer.region(region.columns, region.share)),
                    targets=(region,),
                    layer=self.layers[-1],
                )
            )


def plan_blocks(case: Case, add_layers: Callable[[Block], Layout]) -> Plan:
    """The Plan of the whole stack, with a strategy's `add_layers` called once for each block."""
    places = {
        "native": (),
        "replicated": whole(range(case.devices)),
        "sharded": sharded(case.devices) if case.devices > 1 else whole([0]),
        "first": whole([0]),
    }[case.layout]
    builder, layout = Builder(case), _input_at(case, places)
    inputs: Layout = ()
    for index in range(case.workload.blocks):
        block = Block(builder, index, layout)
        layout = block.finish(add_layers(block))
        inputs = inputs or block.source
    return builder.plan(inputs, layout)


def _input_at(case: Case, places: Sequence[Place]) -> Layout:
    columns = Span(0, case.workload.dims[0])
    return tuple(Buffer("input", place.device, columns).region(share=place.share) for place in places)
