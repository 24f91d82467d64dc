from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ctaflow.reports import Report
from ctaflow.reports.blocks import Chart, Heading, Section
from ctaflow.reports.figures.painting import BESIDE, DARK, IDLE, LIGHT, link_rates, paint_device
from ctaflow.reports.figures.timeline import Panel, draw_timelines
from ctaflow.sim.plan.trace import LAUNCH, TRANSFER


def test_each_wave_is_a_stripe_and_the_second_device_starts_a_wave_later(waves):
    shades, operations = paint_device(waves(2, 4, 3), 1, np.arange(0.5, 50))
    assert (shades == np.repeat([IDLE, DARK, LIGHT, DARK, IDLE], 10)).all()
    assert (operations == np.repeat([-1, 1, 1, 1, -1], 10)).all()


def test_waves_too_short_to_see_share_stripes(waves):
    shades, _ = paint_device(waves(1, 1, 10_000), 0, np.linspace(1, 99_999, 1000))
    stripes = np.diff(np.flatnonzero(np.diff(shades[0])))
    assert stripes.min() >= 4 and stripes.max() <= 6


@pytest.mark.parametrize(
    ("ends_us", "shown", "bottom"),
    [
        (35.0, [0, 0, 0, -1, -1], [DARK, BESIDE, BESIDE, BESIDE, IDLE]),
        (90.0, [0, 0, 0, 1, 1], [DARK, BESIDE, BESIDE, LIGHT, LIGHT]),
    ],
)
def test_a_collective_beside_a_gemm_is_a_strip_even_if_it_is_the_longer(waves, ends_us, shown, bottom):
    launches = np.array([(0, 0, 0.0, 30.0), (1, 0, 10.0, ends_us)], LAUNCH)
    transfers = np.array([(1, 0, 1, 10.0, ends_us, 1e3)], TRANSFER)
    trace = replace(waves(2, 10, 0), launches=launches, transfers=transfers)
    shades, operations = paint_device(trace, 0, np.arange(0.5, 100))
    assert operations[0, 2:50:10].tolist() == shown and shades[-1, 2:50:10].tolist() == bottom


def test_links_carry_the_traces_bytes(waves):
    rates_gb_s = link_rates(waves(2, 4, 3), np.arange(51.0))
    assert not rates_gb_s[0].any()
    assert rates_gb_s[1, 9:13] == pytest.approx([0, 2, 2, 0])  # four times 1000 bytes in 2 µs
    assert rates_gb_s[1].sum() * 1e3 == pytest.approx(12_000)


def test_a_timeline_of_30000_ctas_at_uneven_times_stays_under_2_mb(waves, tmp_path):
    trace = waves(8, 148, 28)
    shifts_us = np.random.default_rng(0).uniform(0, 10, (8, 148))[trace.ctas["device"], trace.ctas["sm"]]
    trace.ctas["start_us"] += shifts_us
    trace.ctas["end_us"] += shifts_us
    chart = Chart(
        "timeline", "", partial(draw_timelines, panels=[Panel("", "pipeline", trace)]), Heading("", "", "")
    )
    Report("", [Section("", [chart])], {}).write_html(tmp_path / "page.html")
    assert len(trace.ctas) > 30_000 and (tmp_path / "page.html").stat().st_size < 2e6
