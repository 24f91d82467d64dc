"""Turns a trace into pixels, so that a timeline's size doesn't grow with the number of CTAs."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.arrays import Floats, Ints
from ctaflow.sim.plan.trace import Trace

Spans: TypeAlias = NDArray[np.void]

IDLE, DARK, LIGHT, BESIDE = range(4)
"""A pixel's shade. Dark and light alternate from one CTA or launch to the next, so that waves show."""
_NOTHING = -1
_STRIPE_PIXELS = 5
"""Narrower stripes would blur into a moiré pattern, so several waves then share one."""
_BESIDE_SHARE = 0.2


def paint_device(trace: Trace, device: int, centres_us: Floats) -> tuple[Ints, Ints]:
    """Returns two images of a device's activity, with a row for each SM and a column for each time.

    The first holds each pixel's shade. The second holds its operation, or -1 where the SM is idle.
    """
    ctas = trace.ctas[trace.ctas["device"] == device]
    launches = trace.launches[trace.launches["device"] == device]
    sms = max(trace.devices[device].sms, int(ctas["sm"].max(initial=0)) + 1)
    untiled = launches[~np.isin(launches["operation"], ctas["operation"])]
    shades, operations = _paint_launches(untiled, set(trace.transfers["operation"].tolist()), sms, centres_us)
    per_stripe = _spans_per_stripe(ctas, centres_us)
    for sm in np.unique(ctas["sm"]):
        spans = np.sort(ctas[ctas["sm"] == sm], order="start_us")
        latest = covering(spans, centres_us)
        busy = latest != _NOTHING
        shades[sm, busy] = DARK + latest[busy] // per_stripe % 2
        operations[sm, busy] = spans["operation"][latest[busy]]
    return shades, operations


def _paint_launches(launches: Spans, senders: set[int], sms: int, centres_us: Floats) -> tuple[Ints, Ints]:
    """Paints launches of untiled kernels over all SMs, since a trace doesn't say which SMs they had.

    Where launches overlap, only one fills the height, and the others get a strip. Operations that compute
    take precedence over the `senders`, which transfer data, and longer ones over shorter ones.
    """
    launches = np.sort(launches, order="start_us")
    totals_us = np.bincount(launches["operation"], launches["end_us"] - launches["start_us"])
    shown, beside = np.full(len(centres_us), _NOTHING), np.zeros(len(centres_us), bool)
    for operation in sorted(
        np.unique(launches["operation"]), key=lambda each: (each in senders, -totals_us[each])
    ):
        members = np.flatnonzero(launches["operation"] == operation)
        latest = covering(launches[members], centres_us)
        running, taken = latest != _NOTHING, shown != _NOTHING
        # A copy that is mostly hidden stays a strip throughout, and doesn't flicker in the gaps.
        hidden = operation in senders and 2 * (running & taken).sum() > running.sum()
        room = running & ~taken & (not hidden)
        shown[room] = members[latest[room]]
        beside |= running & ~room
    busy = shown != _NOTHING
    turns = np.cumsum(np.diff(shown[busy], prepend=shown[busy][:1]) != 0)
    shades, operations = np.full((sms, len(centres_us)), IDLE), np.full((sms, len(centres_us)), _NOTHING)
    shades[:, busy] = DARK + turns // _spans_per_stripe(launches, centres_us) % 2
    operations[:, busy] = launches["operation"][shown[busy]]
    shades[int(sms * (1 - _BESIDE_SHARE)) :, beside] = BESIDE
    return shades, operations


def covering(spans: Spans, centres_us: Floats) -> Ints:
    """Returns, for each time, the index of the last span to have started, or -1 if no span is running.

    The spans must be sorted by their start.
    """
    latest = np.searchsorted(spans["start_us"], centres_us, side="right") - 1
    return np.where(centres_us < np.maximum.accumulate(spans["end_us"])[latest], latest, _NOTHING)


def _spans_per_stripe(spans: Spans, centres_us: Floats) -> int:
    typical_us = float(np.mean(spans["end_us"] - spans["start_us"])) if len(spans) else 0.0
    stripe_us = _STRIPE_PIXELS * (centres_us[1] - centres_us[0])
    return int(np.ceil(stripe_us / typical_us)) if typical_us > 0 else 1


def link_rates(trace: Trace, edges_us: Floats) -> Floats:
    """Returns the GB/s that arrive at each device in each interval between `edges_us`.

    A transfer is spread evenly over its duration. Bytes are counted at their target, since a multicast leaves
    its port once but is recorded for each target.
    """
    rates = np.zeros((len(trace.devices), len(edges_us) - 1))
    for device in np.unique(trace.transfers["target"]):
        sent = trace.transfers[trace.transfers["target"] == device]
        lengths_us = np.maximum(sent["end_us"] - sent["start_us"], 1e-3)
        times_us = np.concatenate([sent["start_us"], sent["start_us"] + lengths_us])
        steps = np.concatenate([sent["bytes"] / lengths_us, -sent["bytes"] / lengths_us])
        order = np.argsort(times_us)
        totals = np.cumsum(np.cumsum(steps[order])[:-1] * np.diff(times_us[order]))
        bytes_so_far = np.interp(edges_us, times_us[order], np.concatenate([[0.0], totals]))
        rates[device] = np.diff(bytes_so_far) / np.diff(edges_us) / 1e3
    return rates
