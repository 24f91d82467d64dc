"""Makes up two traces in Mooncake's format, chat.jsonl and agents.jsonl, in the working folder.

In both, sessions take turns at random. Each turn sends its whole session again, with some new tokens.
"""

import json
import math
from itertools import count
from pathlib import Path

import numpy as np

REQUESTS = 4_000
BLOCK_TOKENS = 512


def write_trace(
    name: str, *, sessions: int, shared: int, first: int, turn: int, turns: int, most: int
) -> None:
    """Writes `REQUESTS` turns of so many open sessions, all of which start with the same `shared` tokens.

    `first` and `turn` are the median tokens that a session's first turn and its later ones add. A session
    ends after a mean of `turns` turns, or when it has `most` tokens.
    """
    random, new_names = np.random.default_rng(0), count(shared // BLOCK_TOKENS)
    open_sessions: dict[int, tuple[int, list[int]]] = {}
    lines, time_ms = [], 0.0
    for _ in range(REQUESTS):
        slot = int(random.integers(sessions))
        added = round((turn if slot in open_sessions else first) * random.lognormal(sigma=0.7))
        tokens, blocks = open_sessions.pop(slot, (shared, list(range(shared // BLOCK_TOKENS))))
        blocks = blocks[: tokens // BLOCK_TOKENS]  # A partial block changes as it fills.
        tokens = min(tokens + added, most)
        blocks += [next(new_names) for _ in range(math.ceil(tokens / BLOCK_TOKENS) - len(blocks))]
        if tokens < most and random.random() > 1 / turns:
            open_sessions[slot] = tokens, blocks
        time_ms += random.exponential(250)
        lines.append(json.dumps({"timestamp": round(time_ms), "input_length": tokens, "hash_ids": blocks}))
    Path(name).write_text("\n".join(lines) + "\n")


write_trace("chat.jsonl", sessions=200, shared=512, first=1_000, turn=600, turns=3, most=16_000)
write_trace("agents.jsonl", sessions=16, shared=16_384, first=4_000, turn=1_500, turns=30, most=100_000)
