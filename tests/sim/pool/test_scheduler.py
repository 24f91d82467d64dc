"""Steps, routing and the prefix cache, none of which needs a clock."""

from hypothesis import given
from hypothesis import strategies as st

from ctaflow.sim import Traffic
from ctaflow.sim.pool.prefixes import as_prefixes
from ctaflow.sim.pool.scheduler import LoadBalancer, Request, Scheduler
from ctaflow.sim.pool.traffic import Prompt


def prompts(*blocks):
    return [
        Prompt(10 * len(own), 0, prefix) for own, prefix in zip(blocks, as_prefixes(blocks, 10), strict=True)
    ]


def spans(step):
    return [(first, rows) for _, first, rows in step]


def test_steps_fill_their_budget_in_order_and_cut_long_prompts():
    scheduler = Scheduler(100, 1000)
    for prompt in (Prompt(30), Prompt(250, 40), Prompt(20)):
        LoadBalancer([scheduler]).route(Request(prompt, 0.0))
    steps = [scheduler.schedule() for _ in range(4)]
    assert [*map(spans, steps)] == [[(0, 30), (40, 70)], [(110, 100)], [(210, 40), (0, 20)], []]
    scheduler.release(steps[0])
    assert scheduler.backlog == 160


def test_several_steps_at_once_never_end_a_prompt():
    scheduler = Scheduler(100, 1000)
    scheduler.add(Request(Prompt(700), 0.0), 0)
    taken = [scheduler.schedule_several(4) for _ in range(3)]
    assert [(count, spans(step)) for count, step in taken] == [
        (4, [(0, 400)]),
        (2, [(400, 200)]),
        (1, [(600, 100)]),
    ]


def test_the_router_prefers_the_prefix_until_its_queue_outweighs_that():
    first, second = Scheduler(100, 1000), Scheduler(100, 1000)
    router, (opening, other, follow_up, third) = (
        LoadBalancer([first, second]),
        prompts("abc", "x", "abcdefgh", "abcz"),
    )
    routes = [router.route(Request(prompt, 0.0)) for prompt in (opening, other, follow_up, third)]
    assert routes == [first, second, first, second]
    assert [request.cached for request in first.waiting] == [0, 30]


def test_a_prefix_that_all_share_leaves_no_cache_unused_once_one_is_full():
    first, second = Scheduler(100, 40), Scheduler(100, 40)
    router, routes = LoadBalancer([first, second]), []
    for prompt in prompts(*(f"s{end}" for end in "abcdefg")):
        routes.append(idle := router.route(Request(prompt, 0.0)))
        idle.release(idle.schedule())
    assert routes == [first] * 4 + [second, first, second]


def test_a_full_cache_evicts_the_end_of_the_least_recent_prompt_first():
    scheduler = Scheduler(100, room_tokens=60)
    requests = [Request(prompt, 0.0) for prompt in prompts("abcd", "abe", "xyz", "abcd", "xyz", "abe")]
    for request in requests:
        LoadBalancer([scheduler]).route(request)
    assert [request.cached for request in requests] == [0, 20, 0, 20, 0, 20]


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=1, max_size=8))
def test_runs_give_the_hits_of_the_blocks_that_they_merge(blocks):
    seen, cached = set(), 0
    for own in blocks:
        leading = next((index for index, name in enumerate(own) if name not in seen), len(own))
        cached += min(10 * leading, 10 * len(own) - 1)
        seen |= set(own)
    assert Traffic(prompts(*blocks)).cached == cached
