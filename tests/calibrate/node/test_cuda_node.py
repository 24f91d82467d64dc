"""The real loads: they reach plausible rates, and they see corrupted bits, faults, hangs and other jobs."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from ctaflow.calibrate.node import accept_node, cuda_node, exercises, sustain
from ctaflow.calibrate.node.cuda_node import CudaNode
from ctaflow.calibrate.node.machine import GpuLoad, Reading
from ctaflow.calibrate.node.sustain import Runner
from ctaflow.runtime.cuda.build import Source, build
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.handles import Memory
from ctaflow.sim.errors import HardwareError

from ...runtime.stand_in import StandIn


def test_the_pattern_kernels_compile():
    assert build(Source("patterns.cu", "sm_100a")).ptx.count(".entry") == 3


def test_the_host_finds_single_wrong_values_in_a_product():
    left, right = (period.astype(np.float32) for period in exercises._periods())
    product = np.tile(left @ right.T, (3, 2))[:600, :500].astype(ml_dtypes.bfloat16)
    assert exercises.wrong_values(product) == 0
    product[599, 499] += 16
    product[0, 0] = np.nan
    assert exercises.wrong_values(product) == 2


class TimedExercise:
    """Batch i takes `seconds(i)` on a clock that ticks a millisecond each time it is read."""

    work = 2.0

    def __init__(self, monkeypatch, seconds):
        self.now, self.idle_from, self.seconds = 0.0, 0.0, seconds
        driver = SimpleNamespace(event=lambda gpu: SimpleNamespace(), has_passed=lambda e: e.at <= self.now)
        self.checker = SimpleNamespace(driver=driver, stream=SimpleNamespace(gpu=0), wrong_words=lambda: 7)
        monkeypatch.setattr(sustain, "time", SimpleNamespace(monotonic=self.tick))

    def tick(self):
        self.now += 0.001
        return self.now

    def enqueue(self, batch, done):
        done.at = self.idle_from = max(self.idle_from, self.now) + self.seconds(batch)

    def reading(self, end):
        runner = Runner(self)
        while runner.advance(end):
            pass
        return runner.reading(Reading())


def test_the_rate_is_the_one_after_a_gpu_has_throttled(monkeypatch):
    reading = TimedExercise(monkeypatch, lambda batch: 0.01 if batch < 50 else 0.02).reading(end=4)
    assert (reading.rate, reading.wrong_words) == (pytest.approx(2.0 / 0.02, rel=0.01), 7)


def test_a_batch_that_never_ends_is_a_fault(monkeypatch):
    assert "hung" in TimedExercise(monkeypatch, lambda batch: 0.01 if batch < 5 else 1e9).reading(end=1).fault


def test_an_error_from_cuda_is_a_fault(monkeypatch):
    def fail(batch):
        raise HardwareError("GPU 0 failed with CUDA_ERROR_ECC_UNCORRECTABLE")

    assert "ECC" in TimedExercise(monkeypatch, fail).reading(end=1).fault


def read_on_first_gpu(kind):
    machine = CudaNode()
    (reading,) = machine.sustain([GpuLoad(kind, (machine.gpus()[0],))], 0.05)
    return reading


@pytest.mark.gpu
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def little_memory(self, monkeypatch):
        monkeypatch.setattr(cuda_node, "_MEMORY_SHARE", 0.01)

    @pytest.mark.parametrize("kind", ["compute", "memory", "host link"])
    def test_a_sound_part_gives_right_bits(self, kind):
        reading = read_on_first_gpu(kind)
        assert (reading.fault, reading.skipped, reading.wrong_words) == (None, None, 0)
        assert reading.rate > 1

    @pytest.mark.parametrize(
        ("kind", "check"),
        [("compute", "check_equal"), ("memory", "check_pattern"), ("host link", "check_pattern")],
    )
    def test_one_flipped_bit_is_counted(self, monkeypatch, kind, check):
        driver, sound, calls = get_driver(), getattr(exercises.Checker, check), []

        def flip_once(checker, memory, expected):
            calls.append(memory)
            if len(calls) == 3:
                driver.wait(checker.stream)
                last_word = Memory(memory.gpu, memory.address + memory.size - 4, 4)
                driver.write(last_word, driver.read(last_word, np.uint32) ^ 1 << 19)
            sound(checker, memory, expected)

        monkeypatch.setattr(exercises.Checker, check, flip_once)
        assert read_on_first_gpu(kind).wrong_words == 1

    def test_another_process_makes_it_busy(self):
        machine = CudaNode()
        program = "import cupy; x = cupy.zeros(2**26); print(flush=True)\nwhile True: float(x.sum())"
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
            try:
                other.stdout.readline()
                assert machine.busy(machine.gpus()[0])
            finally:
                other.kill()


@pytest.mark.multi_gpu
def test_every_link_of_this_machine_carries_right_bits():
    count = len(get_driver().gpus())
    links = [check for check in accept_node(gpus=count, seconds=1).checks if check.part == "link"]
    assert len(links) == 2 * count * (count - 1)
    assert all(check.outcome != "fail" or check.slow for check in links)


class StandInNode(StandIn):
    """The driver's stand-in, whose work ends at once."""

    def has_passed(self, event):
        return True


def test_on_four_gpus_each_link_is_written_by_its_sender_and_checked_by_its_receiver(monkeypatch):
    driver = StandInNode(4)
    monkeypatch.setattr(cuda_node, "start_driver", lambda: driver)
    monkeypatch.setattr(cuda_node, "_LINK_BUFFER_BYTES", 64)
    launches = []

    def launch(stream, kernel, blocks, threads, arguments):
        name = "write" if len(arguments) == 3 else "check"
        launches.append((name, stream.gpu, driver.locate(int(arguments[0]))[0].gpu, int(arguments[2])))
        buffer = [driver.array(arguments[0], 1, 32)]
        return lambda: driver.submit(name, stream, *(([], buffer) if name == "write" else (buffer, [])), None)

    monkeypatch.setattr(driver, "launch", launch)
    machine = CudaNode()
    loads = [GpuLoad("link", ends) for ends in itertools.permutations(machine.gpus()[:4], 2)]
    readings = machine.sustain(loads, 0)
    assert all(reading.rate > 0 and not reading.fault for reading in readings)
    writes = {(sender, home, batch) for name, sender, home, batch in launches if name == "write"}
    assert writes == {(*ends, batch) for ends in itertools.permutations(range(4), 2) for batch in range(4)}
    assert all(gpu == home for name, gpu, home, _ in launches if name == "check")
    assert all(
        write in check.follows for write, check in zip(driver.work[::2], driver.work[1::2], strict=True)
    )
    first_work = driver.calls.index(("work", "write"))
    assert {name for name, _ in driver.calls[first_work:]} == {"work"}, (
        "nothing is allocated or loaded after that"
    )


def test_the_host_link_of_one_gpu_is_tested_without_opening_another(monkeypatch):
    driver = StandInNode(4)
    monkeypatch.setattr(cuda_node, "start_driver", lambda: driver)
    monkeypatch.setattr(cuda_node, "_HOST_BUFFER_BYTES", 64)
    machine = CudaNode()
    (reading,) = machine.sustain([GpuLoad("host link", (machine.gpus()[2],))], 0)
    assert reading.rate > 0 and ("pin", 2) in driver.calls
    assert {gpu for name, gpu in driver.calls if name in ("pin", "allocate", "load")} == {2, None}


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("GPU 0 is out of memory: the run needs", "skipped"),
        ("failed with CUDA_ERROR_ECC_UNCORRECTABLE", "fault"),
    ],
)
def test_a_load_that_cannot_be_prepared_is_a_fault_only_if_the_hardware_failed(monkeypatch, message, field):
    def refuse(gpu, size):
        raise HardwareError(message)

    driver = StandInNode()
    monkeypatch.setattr(driver, "allocate", refuse)
    monkeypatch.setattr(cuda_node, "start_driver", lambda: driver)
    assert read_on_first_gpu("memory") == Reading(**{field: message})
