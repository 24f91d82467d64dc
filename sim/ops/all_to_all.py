"""Sends each token to the devices that have its experts, or their results back to be summed."""

from dataclasses import dataclass

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Site
from ctaflow.sim.ops.routing import reach


@dataclass(frozen=True, kw_only=True)
class AllToAll(Collective):
    """An all-gather or a reduce-scatter that leaves out the rows which a rank's experts don't get.

    A row goes to a rank once, however many of its experts lie there, as in DeepEP.
    """

    experts: Experts
    """One rank's shard."""

    def work(self, site: Site, rows: Span) -> Work:
        system, ranks, sent_rows = site.system, len(self.ranks), rows.size * reach(self.experts, rows.size)
        regions = self.targets if self.kind == "all_gather" else self.sources
        row_bytes = sum(region.row_bytes for region in regions if region.device == self.device)
        if site.device.partition:
            return super().work(site, Span(0, sent_rows * row_bytes / self.ranks[0].row_bytes))
        nccl, link, sent_bytes = system.collectives, system.link, sent_rows * row_bytes * (1 - 1 / ranks)
        # Where only some ranks own rows, their ports carry more than those of the experts do.
        owners = self.sources if self.kind == "all_gather" else self.targets
        sent_bytes = sent_bytes * ranks / len({region.device for region in owners})
        port_share = link.exchange_share(system.node.gpus, ranks)
        return Work(
            cycles=0.0,
            sms=nccl.sms,
            fixed_us=nccl.start_us + nccl.multimem_hops * link.loaded_latency_us,
            link_bytes=sent_bytes,
            link_us=sent_bytes / (link.available_gb_s * 1e3 * port_share * nccl.ring_efficiency),
        )
