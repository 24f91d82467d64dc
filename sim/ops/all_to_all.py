"""Sends each token to the devices that have its experts, or their results back to be summed."""

from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.collective import Collective, nccl_work
from ctaflow.sim.ops.operation import Site
from ctaflow.sim.ops.routing import reach
from ctaflow.sim.ops.sequence import either


@dataclass(frozen=True, kw_only=True)
class AllToAll(Collective):
    """An all-gather of the tokens, or a reduce-scatter of their results, by the faster of two libraries.

    NCCL sends every row to every rank. DeepEP sends a row only to the ranks that have any of its experts,
    and once to each, but on few SMs and with a long start. Engines offer both.
    """

    experts: Experts
    """One rank's shard."""
    only_deep_ep: bool = False
    """Whether NCCL is ruled out, as it is for a measured row of DeepEP."""

    def work(self, site: Site, rows: Span) -> Work:
        regions = self.targets if self.kind == "all_gather" else self.sources
        row_bytes = sum(region.row_bytes for region in regions if region.device == self.device)
        sent_rows = rows.size * reach(self.experts, rows.size)
        if site.device.partition:
            return super().work(site, Span(0, sent_rows * row_bytes / self.ranks[0].row_bytes))
        # Where only some ranks own rows, each of those has more to send than an even share.
        system, owners = site.system, self.sources if self.kind == "all_gather" else self.targets
        crowding = len(self.ranks) / len({region.device for region in owners})
        deep_ep = self._deep_ep(
            system, crowding * rows.size / len(self.ranks), crowding * sent_rows * row_bytes
        )
        if self.only_deep_ep:
            return deep_ep
        nccl = nccl_work(system, self.kind, len(self.ranks), crowding * rows.size * row_bytes)
        busy_us = larger(deep_ep.cycles / system.power.top_clock_ghz / 1e3, deep_ep.link_us)
        return either(deep_ep.fixed_us + busy_us < nccl.fixed_us + nccl.link_us, deep_ep, nccl)

    def _deep_ep(self, system: System, tokens: Quantity, queued_bytes: Quantity) -> Work:
        """Returns the work of a rank that owns `tokens`. Rows that stay on it are queued too."""
        costs, link, ranks = system.exchange, system.link, len(self.ranks)
        token_cycles, bytes_per_cycle, fixed_us = (
            (costs.dispatch_token_cycles, costs.dispatch_bytes_per_cycle, costs.dispatch_us)
            if self.kind == "all_gather"
            else (costs.combine_token_cycles, costs.combine_bytes_per_cycle, costs.combine_us)
        )
        sent_bytes = queued_bytes * (1 - 1 / ranks)
        port_gb_s = link.available_gb_s * link.exchange_share(system.node.gpus, ranks)
        return Work(
            cycles=(tokens * token_cycles + queued_bytes / bytes_per_cycle) / costs.sms,
            sms=costs.sms,
            fixed_us=fixed_us,
            link_bytes=sent_bytes,
            link_us=sent_bytes / (port_gb_s * 1e3 * system.collectives.ring_efficiency),
        )
