"""Hands a stream's requests to the replicas at their times, by the host's clock."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate, cycle

from ctaflow.runtime.cuda.devices import check_devices
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.serving.replica import Replica, plan_replica
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.pool.deployment import Deployment
from ctaflow.sim.pool.replay import Replay, summary
from ctaflow.sim.pool.scheduler import LoadBalancer, Request
from ctaflow.sim.pool.traffic import Arrivals

_REST_S = 0.5
"""The pause ahead of a replay, as the prediction starts with rested GPUs too."""


def measure_replay(
    deployment: Deployment, stream: Arrivals, rate: float, progress: Callable[[int, int], None] | None = None
) -> Replay:
    """Plays the stream once at so many requests a second, and returns what its requests met."""
    driver, case, longest = get_driver(), deployment.case, deployment.longest
    check_devices(driver, case.first_devices(deployment.replicas * case.devices))
    served = (prompt.tokens for prompt in stream.prompts if prompt.tokens <= longest)
    loading = plan_replica(driver, deployment, max(served, default=1))
    replicas = [Replica(loading, deployment, index) for index in range(deployment.replicas)]
    router = LoadBalancer.over([replica.schedulers for replica in replicas])
    times_us = accumulate(gap * 1e6 / rate for gap in stream.gaps)
    requests = list(map(Request, cycle(stream.prompts), times_us))
    time.sleep(_REST_S)
    for replica in replicas:
        replica.start_clock()
    coming, origin_s, is_busy = deque(enumerate(requests)), time.perf_counter(), True
    with collection_paused():
        while coming or is_busy:
            now_us = (time.perf_counter() - origin_s) * 1e6
            while coming and coming[0][1].arrived_us <= now_us:
                index, request = coming.popleft()
                if index % len(stream.prompts) == 0:  # A repeat stands for other users' prompts.
                    router.forget_prefixes()
                if request.prompt.tokens <= longest:
                    router.route(request)
                if progress:
                    progress(index + 1, len(requests))
            is_busy = sum(replica.advance(now_us) for replica in replicas) > 0
    for replica in replicas:
        replica.finish(origin_s)
    return summary(deployment, requests, rate, busy_us=math.nan)
