"""A pool of GPUs that prefills a stream of requests: how many it can take within a latency objective.

The latency of one step on an idle node doesn't say which layout to deploy, because a pipeline that is slow
for one request overlaps many, and several small replicas waste no time on communication. So this package
replays traffic through a router and each replica's scheduler, in a second, small SimPy model.

The pool has no costs of its own: `costs` asks the planner's models what each step takes. The `scheduler`
knows neither time nor costs, so the runtime drives real GPUs with the same code.
"""

from ctaflow.sim.pool.search import capacity

__all__ = ["capacity"]
