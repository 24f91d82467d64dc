"""Tries a GEMM kernel on a GPU before anything relies on it.

A kernel that hangs can't be stopped from inside its process, and one that faults ruins the CUDA context for
good. So the trial runs in a process of its own, which is killed at a deadline.
"""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ctaflow.runtime.cuda.build import Source, architecture, cache_folder, digest
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.inputs.files import write_atomically

GEMM_VARIABLE = "CTAFLOW_GEMM"
"""The environment variable that names the kernel to use, and so skips the check."""
PASSED = "passed"
DEADLINE_S = 90.0
"""The trial takes milliseconds. The rest is for starting Python and CUDA and compiling, on a slow host."""
_TRIAL = "ctaflow.runtime.selfcheck"
_KILL_S = 10.0
_OPENS_CONTEXT = "cuDevicePrimaryCtxRetain"


@functools.cache
def find_failure(gpu: GpuInfo, kernel: str) -> str | None:
    """Runs the kernel's self-check, and returns what went wrong, or None.

    A pass is remembered on disk. A failure is not, as its cause may be temporary.
    """
    trial = Source(kernel, architecture(gpu.capability), (("GPU", gpu.uuid),))
    record = cache_folder() / f"{digest(trial)}.passed"
    if os.path.exists(record):  # noqa: PTH110 (Path.exists raises where the folder can't be read)
        return None
    settings = {GEMM_VARIABLE: kernel, "CUDA_VISIBLE_DEVICES": gpu.uuid}
    failure = run_apart(["-m", _TRIAL], settings, DEADLINE_S)
    if failure is None:
        with contextlib.suppress(OSError, CtaflowError):  # The next process then checks again.
            record.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(record, f"{kernel} passed on {gpu.name}, {gpu.uuid}\n")
    return failure


def explain_failure(gpu: GpuInfo, kernel: str, failure: str) -> str:
    """Describes a failure for the user. A trial that couldn't open the GPU doesn't blame the kernel."""
    where = f"on GPU {gpu.index} ({gpu.name})"
    if _OPENS_CONTEXT not in failure:
        return f"the {kernel} kernel failed its self-check {where}: {failure}"
    setting = f"{GEMM_VARIABLE}={kernel}"
    return (
        f"the {kernel} kernel's self-check could not run {where}: its process got no CUDA context, as "
        f"happens in exclusive-process mode while this one holds the GPU ({failure}). With the GPU free, run "
        f"`{setting} CUDA_VISIBLE_DEVICES={gpu.uuid} python -m {_TRIAL}`, and if that prints "
        f"'{PASSED}', set {setting} from then on"
    )


def run_apart(arguments: Sequence[str], settings: Mapping[str, str], deadline_s: float) -> str | None:
    """Runs Python in a child process, and returns what went wrong, or None if it printed `PASSED`."""
    # -P and the path give the child this process's packages, and nothing from the working folder.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **settings}
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return f"its process could not start ({error})"
    try:
        output, errors = child.communicate(timeout=deadline_s)
    except subprocess.TimeoutExpired:
        return f"it had not ended after {deadline_s:g} s"
    finally:
        child.kill()
        # A process that is stuck in the driver may outlive its kill, and must not hold this one.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_KILL_S)
    if child.returncode == 0 and output.split()[-1:] == [PASSED]:
        return None
    return (errors.strip().splitlines() or [f"its process ended with status {child.returncode}"])[-1]
