import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctaflow.reports import read_trace, write_trace
from ctaflow.reports.traces import pack_lanes
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.plan.trace import CTA, Trace


def events_of(trace, path):
    write_trace(trace, path)
    return json.loads(path.read_text())["traceEvents"]


def assert_no_overlap(events):
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append((event["ts"], event["dur"]))
    for slices in tracks.values():
        assert all(start + length < following for (start, length), (following, _) in pairwise(sorted(slices)))


def test_every_strategy_reads_back_whole_and_overlaps_nowhere(comparison, tmp_path):
    for result in comparison.results:
        trace = result.trace
        assert_no_overlap(events_of(trace, tmp_path / "trace.json"))
        again = read_trace(tmp_path / "trace.json")
        assert (again.origin, again.devices, again.operations) == (
            trace.origin,
            trace.devices,
            trace.operations,
        )
        for name in ("ctas", "launches", "transfers"):
            assert np.array_equal(getattr(again, name), getattr(trace, name))


def test_each_sm_and_link_has_a_track(waves, tmp_path):
    events = events_of(waves(2, 3, 4), tmp_path / "trace.json")
    tracks = {(e["pid"], e["args"]["name"]) for e in events if e["name"] == "thread_name"}
    assert {(pid, f"SM {sm}") for pid in (1, 2) for sm in range(3)} < tracks
    assert {name for _, name in tracks if "Link" in name} == {
        f"Link to GPU 1{lane}" for lane in ("", " (2)", " (3)")
    }
    assert sum(event.get("cat") == "cta" for event in events) == 24


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 1), st.floats(0, 0.02), st.floats(0, 0.01)), max_size=12))
def test_slices_that_overlap_by_any_amount_get_tracks_of_their_own(tmp_path_factory, spans):
    ctas = np.array(
        [(0, 0, 0, sm, 0, 1e3 + start, 1e3 + start + length, 0) for sm, start, length in spans], CTA
    )
    trace = Trace(origin="measured", devices=(Device(0, 2, True),), operations=("a",), ctas=ctas)
    events = events_of(trace, tmp_path_factory.getbasetemp() / "overlaps.json")
    assert sum(event["ph"] == "X" for event in events) == len(spans)
    assert_no_overlap(events)


def test_a_lane_is_reused_as_soon_as_it_is_free():
    assert pack_lanes(np.array([0, 1, 2, 3, 9]), np.array([2, 5, 4, 4, 10])).tolist() == [0, 1, 0, 2, 0]


def test_a_time_that_was_not_recorded_survives(waves, tmp_path):
    trace = waves(1, 1, 1, names=('"naïve"\n',))
    trace.ctas["signalled_us"] = np.nan
    write_trace(replace(trace, origin="measured"), tmp_path / "trace.json")
    again = read_trace(tmp_path / "trace.json")
    assert np.isnan(again.ctas["signalled_us"]).all() and again.operations == trace.operations


def test_no_version_reads_as_the_first_and_a_later_one_is_refused(waves, tmp_path):
    path = tmp_path / "trace.json"
    write_trace(waves(1, 1, 1), path)
    text = path.read_text()
    path.write_text(text.replace(',"version":1', ""))
    assert len(read_trace(path).ctas) == 1
    path.write_text(text.replace('"version":1', '"version":2'))
    with pytest.raises(InputError, match="version 2"):
        read_trace(path)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-40], lambda text: "[]", lambda text: text.replace("tile", "t")]
)
def test_a_damaged_file_is_refused_by_name(waves, tmp_path, damage):
    path = tmp_path / "trace.json"
    write_trace(waves(1, 2, 2), path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=r"trace\.json is not a trace"):
        read_trace(path)
