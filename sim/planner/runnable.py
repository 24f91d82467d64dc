"""What the models predict but the runtime has no kernels for."""

from collections.abc import Iterator

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.decoder_spec import ExpertMlp, GroupedHeads
from ctaflow.sim.graph.elementwise import GATED
from ctaflow.sim.graph.linear import Linear
from ctaflow.sim.hardware.kernels import built_tiles, holds_gate, is_ping_pong
from ctaflow.sim.planner.evidence.kinds import LINKED, link_of
from ctaflow.sim.strategies import layout_of


def why_not_run(case: Case, subject: str = "This") -> str | None:
    """Returns a sentence that names every part of the case that can't run, or None.

    The sentence calls the case `subject`. The case's settings must be filled in.
    """
    reason = _reason([*_predicted_only(case), *_unbuilt_kernels(case), *_unsupported_hardware(case)])
    return reason and f"{subject} {reason}."


def _unbuilt_kernels(case: Case) -> Iterator[str]:
    """Yields each of the layout's kernels whose tile the runtime doesn't ship."""
    if (own := layout_of(case).kernels) is None:
        return
    built = built_tiles(case.system.gpu.architecture, own.kind, case.workload.graph.operand_type.itemsize)
    for tile in (own.tile, own.first_tile):
        if tile not in built:
            yield f"a {own.kind} kernel with {tile} tiles"
    # Only an MLP is checked, because a decoder's gated layer falls back to a block tile.
    first, is_gated_mlp = own.first_tile, case.workload.activation in GATED and not case.workload.decoder
    if is_gated_mlp and first in built and not holds_gate(first, is_ping_pong(first)):
        yield f"a gated layer in tiles of {first}"


def _unsupported_hardware(case: Case) -> Iterator[str]:
    """Yields what the runtime would need on the case's own system. A run checks the real machine itself."""
    system, layout = case.system, layout_of(case)
    cores, crosses_links = system.gpu.tensor_cores, link_of(case) in LINKED
    if system.gpu.architecture in ("ampere", "ada"):
        yield f"support for {cores.title} GPUs"
    if layout.kernels and cores.instruction == "mma.sync":
        yield f"a port of its portable mma.sync GEMM to {cores.title}, which this time assumes"
    if crosses_links and layout.pipelines_tiles and system.link.topology == "pcie":
        yield "a protocol that needs no atomics between GPUs, as PCIe has none"
    if crosses_links and case.devices > system.node.gpus_per_host:
        yield f"runs across hosts, and each has {system.node.gpus_per_host} GPUs"


def check_runnable(case: Case) -> None:
    """Refuses what no choice of settings could run."""
    if reason := _reason([*_predicted_only(case)]):
        raise InputError(f"this {reason}")


def _reason(parts: list[str]) -> str | None:
    return (
        f"can be predicted but not run, as the runtime lacks: {', '.join(dict.fromkeys(parts))}"
        if parts
        else None
    )


def _predicted_only(case: Case) -> Iterator[str]:
    """Yields each feature of the case that the models can predict and the runtime can't run."""
    workload = case.workload
    if case.settings.kernel == "tuned" and case.settings.strategy in ("context", "dp_attention", "tp_async"):
        yield "our kernels on a share of the rows"
    if any(each.widens for each in workload.linear_types):
        yield f"GEMMs that dequantise their weights ({workload.dtype})"
    elif len(workload.linear_types) > 1:
        yield "linear layers of several types in one model"
    elif workload.dtype != "bf16":
        yield from _narrow_parts(case)
    if workload.kv_dtype != "bf16":
        yield "an FP8 KV cache (--kv-dtype bf16 runs without one)"
    for layer in workload.decoder_layers:
        if isinstance(layer.mlp, ExpertMlp):
            yield "experts"
        if isinstance(layer.attention, GroupedHeads):
            yield from _parts_of_heads(layer.attention, workload.tokens)
        else:
            yield layer.attention_kind
    yield from workload.decoder.predicted_only if workload.decoder else ()
    if case.timing.launch == "served":
        yield "a serving engine, whose own time `--launch served` adds"


def _parts_of_heads(heads: GroupedHeads, tokens: int) -> Iterator[str]:
    parts = {
        "one norm over all heads": heads.joint_norm,
        "a norm of the values": heads.value_norm,
        "keys that are also the values": heads.keys_are_values,
        "a gate on attention's output": heads.output_gate,
    }
    yield from (part for part, is_there in parts.items() if is_there)
    if heads.rope and heads.rope.longest and tokens > heads.rope.longest:
        yield f"the rotary frequencies past {heads.rope.longest:,} tokens"


def _narrow_parts(case: Case) -> Iterator[str]:
    """Yields what the runtime lacks to run a workload in FP8 or FP4."""
    workload, graph = case.workload, case.workload.graph
    if workload.dtype == "fp4" or case.system.gpu.architecture != "hopper":
        yield f"kernels for {workload.dtype} on {case.system.gpu.tensor_cores.title}"
    elif workload.kernels:
        yield f"users' kernels beside {workload.dtype}"
    else:
        layers = (node for node in graph.nodes if isinstance(node, Linear))
        narrow = (
            matrix for layer in layers for matrix in layer.matrices if matrix.dtype == graph.operand_type
        )
        step = graph.operand_type.step
        if odd := next((side for matrix in narrow for side in matrix.shape if side % step), None):
            yield f"{workload.dtype} kernels for a width of {odd}, which is no multiple of {step}"
