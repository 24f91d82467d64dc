"""The discrete-event simulator, which runs a Plan CTA by CTA on SimPy.

Launches and CTAs are processes that compete for SMs, the clock, HBM and links. So waves, stalls and
contention follow from the schedule, where the analytical model has to approximate them. Every event records
its cause, and the chain of causes behind the last event splits the latency into named terms.
"""

from ctaflow.sim.des.simulation import simulate

__all__ = ["simulate"]
