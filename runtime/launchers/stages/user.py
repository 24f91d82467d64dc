"""A user's own kernel as a stage: builds it, checks that it fits the protocol, and packs its arguments."""

import re

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.cuda.small_kernels import pointer
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.runtime.launchers.stages.kernel import Operands, PackArguments, StageKernel
from ctaflow.runtime.launchers.stages.structs import STAGE, pack
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.tensors import WIDTH_STEP
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.ops.user import UserStage

_POINTER_BYTES = 8
_SM_REGISTERS = 65_536
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?){", re.DOTALL)
_PARAMETER = re.compile(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", re.MULTILINE)
_PROTOCOL_STEPS = {"prologue": "ld.acquire.sys", "epilogue": "atom.acq_rel"}
"""The PTX instruction by which each step of the protocol can be recognised in a compiled kernel."""


def user_stage_kernel(op: UserStage, gpu: GpuInfo) -> StageKernel:
    user = op.user
    source = checked_source(user, architecture(gpu.capability), len(op.targets))

    def load(context: Context) -> PackArguments:
        arrays = {i: v for i, v in enumerate(user.arguments) if isinstance(v, np.ndarray)}
        uploaded = {i: context.driver.upload(gpu.index, array) for i, array in arrays.items()}
        return lambda operands: [
            _pack_tensors(op, operands),
            *(pointer(uploaded[i]) if i in uploaded else value for i, value in enumerate(user.arguments)),
        ]

    return StageKernel(
        name=f"the user's {user.name}",
        source=source,
        entry=user.name,
        threads=user.threads,
        shared_bytes=user.shared_bytes,
        load=load,
    )


def checked_source(user: UserKernel, target: str, targets: int = 1) -> Source:
    """Compiles the kernel, and refuses what would fault or stall at its launch. It needs no GPU."""
    if not user.source.strip():
        raise InputError(f"kernel {user.name!r} has no source, so it can be predicted but not run")
    source = Source(f"{user.name}.user.cu", target, (("CTAFLOW_TARGETS", targets),), user.source)
    binary = build(source)
    entries = {name: (parameters, bounds) for name, parameters, bounds in _ENTRY.findall(binary.ptx)}
    if user.name not in entries:
        raise InputError(
            f"the source of kernel {user.name!r} has no entry point of that name, only "
            f'{sorted(entries)}. Declare it as: extern "C" __global__ void {user.name}(...)'
        )
    parameters, bounds = entries[user.name]
    _check_parameters(user, parameters, targets)
    _check_threads(user, bounds, binary.log)
    for step, instruction in _PROTOCOL_STEPS.items():
        if instruction not in binary.ptx:
            raise InputError(
                f"kernel {user.name!r} never calls the {step}. Its loop over tiles must be: "
                "for (int tile; (tile = cta.prologue()) != ctaflow::NO_TILE; cta.epilogue())"
            )
    return source


def _check_parameters(user: UserKernel, parameters: str, targets: int) -> None:
    found = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(parameters)]
    if found[:2] != [STAGE.itemsize, _tensors_struct(targets).itemsize]:
        raise InputError(
            f"the first two parameters of kernel {user.name!r} must be a ctaflow::Stage and a "
            "ctaflow::Tensors, by value"
        )
    given = [_POINTER_BYTES if isinstance(value, np.ndarray) else value.itemsize for value in user.arguments]
    if found[2:] != given:
        raise InputError(
            f"kernel {user.name!r} has parameters of {found[2:]} bytes after the stage and the tensors, but "
            f"its arguments have {given}. An array arrives as a pointer, and a NumPy scalar by value"
        )


def _check_threads(user: UserKernel, bounds: str, log: str) -> None:
    if (bound := re.search(r"\.maxntid (\d+)", bounds)) and user.threads > int(bound[1]):
        raise InputError(
            f"kernel {user.name!r} is given {user.threads} threads, and its __launch_bounds__ allow at most "
            f"{bound[1]} threads"
        )
    used = re.search(rf"entry function '{user.name}'.*?Used (\d+) registers", log, re.DOTALL)
    if used and int(used[1]) * user.threads > _SM_REGISTERS:
        raise InputError(
            f"kernel {user.name!r} uses {used[1]} registers in each of {user.threads} threads, and an SM has "
            f"{_SM_REGISTERS:,}. Give it fewer threads, or __launch_bounds__({user.threads})"
        )


def _tensors_struct(targets: int) -> np.dtype[np.void]:
    """Returns the layout of the struct `Tensors` of user.cuh."""
    return np.dtype([("matrices", "u8", (1 + targets, 2)), ("shape", "i4", 2), ("tile_shape", "i4", 2)])


def _pack_tensors(op: UserStage, operands: Operands) -> NDArray[np.void]:
    source = operands.sources[0]
    fields = {
        "matrices": [(m.address, m.pitch // WIDTH_STEP) for m in (source, *operands.targets)],
        "shape": (source.rows, source.columns),
        "tile_shape": op.tile_shape,
    }
    return pack(_tensors_struct(len(operands.targets)), fields)
