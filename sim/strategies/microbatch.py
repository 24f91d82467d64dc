"""Micro-batching: layers on devices in order, and one cuBLAS launch for each chunk of rows and layer."""

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Buffer, Region
from ctaflow.sim.strategies.block import Block
from ctaflow.sim.strategies.builder import Layout
from ctaflow.sim.strategies.cublas_layers import add_layer
from ctaflow.sim.strategies.movement import Place, gather, whole
from ctaflow.sim.strategies.splitting import Piece, Stage, assign
from ctaflow.sim.strategies.strategy import Options, Strategy, chunk_options, needs_devices, split_options


def add_layers(block: Block) -> Layout:
    case, builder = block.case, block.builder
    stages = [Stage(block.columns(i), block.workload.layers[i].weights) for i in block.layers]
    pieces = assign(stages, range(case.devices), case.placement[0].sms, case.settings.split or "layers")
    readers = [whole(piece.device for piece in stage) for stage in pieces]
    layout = block.input([place.device for place in readers[0]])
    builder.begin_phase(case.settings.chunk_rows)
    homes = [*readers[1:], block.output_places]
    for layer, stage, here, onward in zip(block.layers, pieces, readers, homes, strict=True):
        if layer == block.layers[0]:
            # On the stream of the hand-offs, a chunk's input would wait for the last chunk's output.
            sources = gather(builder, layout, here, for_io=True, stream="input")
        else:
            sources = gather(builder, layout, here)
        layout = tuple(_target(block, layer, piece, onward) for piece in stage)
        for source, target in zip(sources, layout, strict=True):
            returns = layer == block.layers[-1] and target.device != source.device
            add_layer(block, layer, source, target, for_io=returns)
    return layout


def _target(block: Block, layer: int, piece: Piece, onward: tuple[Place, ...]) -> Region:
    """cuBLAS writes to one place only, so a piece with several readers is copied under either hand-off."""
    tensor = block.tensor(layer)
    if block.case.settings.handoff == "direct" and len(onward) == 1:
        return Buffer(tensor, onward[0].device, block.columns(layer)).region(piece.columns)
    if any(place.device == piece.device for place in onward):
        return Buffer(tensor, piece.device, block.columns(layer)).region(piece.columns)
    return Buffer(tensor, *piece).region()


def options(case: Case) -> Options:
    return {**split_options(case), **chunk_options(case), "handoff": ("direct", "copy")}


MICROBATCH = Strategy("microbatch", add_layers, options, needs_devices)
