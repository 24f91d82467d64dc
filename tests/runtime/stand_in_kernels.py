"""The small kernels in NumPy, on the arguments that their launches pack."""

import ml_dtypes
import numpy as np

BF16, FP8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)


def _rows(driver, view, rows, vectors):
    return driver.array(view[0], rows, vectors * 8, view[1] * 8)


def _floats(driver, address, count):
    return driver.array(address, 1, count, dtype=np.float32) if address else 0


def _table(driver, address, entries):
    """Entries of the step's table."""
    return driver.array(address, entries, 4, dtype=np.int32)


def _output(driver, words, rows, vectors):
    """The arrays that the struct `Output` writes, and its `store`."""
    if len(words) == 2:
        target = _rows(driver, words, rows, vectors)
        return [target], lambda x, own=slice(None): np.copyto(target[own], x[own].astype(BF16))
    fields = np.array(words, np.uint64).view("u8, u4, f4, u8, u8, u4, u4").item()
    first, pitch, inverse_scale, scales, transposed, scales_pitch, transposed_pitch = fields
    target, blocks = driver.array(first, rows, vectors * 8, pitch * 8, FP8), vectors // 16
    layouts = [driver.array(scales, rows, blocks, scales_pitch, np.float32)] if scales else []
    if transposed:
        layouts.append(driver.array(transposed, blocks, rows, transposed_pitch, np.float32).T)

    def store(x, own=slice(None)):
        for layout in layouts:
            layout[own] = abs(x).reshape(rows, blocks, 128).max(2)[own] / 448
        divisors = [np.where(layout > 0, layout, 1) for layout in layouts]  # A block of zeros stays zero.
        scaled = x / np.repeat(divisors[0], 128, 1) if layouts else x * inverse_scale
        target[own] = np.clip(scaled[own], -448, 448).astype(FP8)

    return [target, *layouts], store


def _stored(driver, reads, words, rows, vectors, compute):
    writes, store = _output(driver, words, rows, vectors)
    return reads, writes, lambda *values: store(compute(*values))


def _transpose(driver, _, blocks, target, source, rows, columns):
    assert blocks * 256 >= rows * columns
    read = driver.array(source[0], rows, columns, source[1], np.float32)
    return [read], [driver.array(target[0], columns, rows, target[1], np.float32)], np.transpose


def _pointwise(driver, activation, blocks, target, source, addend, bias, rows, vectors):
    assert blocks * 512 >= rows * vectors
    halves = 2 if activation.endswith("glu") else 1

    def compute(x, extra=0):
        gate, *up = np.split(x + _floats(driver, bias, x.shape[1]), halves, axis=1)
        logit = gate if activation == "swiglu" else 1.5957691 * (gate + 0.044715 * gate**3)
        smooth = gate * (1 + np.tanh(logit / 2)) / 2
        return {"none": gate, "relu": np.maximum(gate, 0)}.get(activation, smooth) * (
            up[0] if up else 1
        ) + extra

    addends = [_rows(driver, addend, rows, vectors)] if addend[0] else []
    reads = [_rows(driver, source, rows, vectors * halves), *addends]
    return _stored(driver, reads, target, rows, vectors, compute)


def _norm(driver, _, rows, target, source, scale, shift, vectors, centred, epsilon, requests):
    def compute(x):
        if requests:
            x = np.concatenate(
                [
                    _rows(driver, (source[0] + 16 * source[1] * int(row), source[1]), 1, vectors)
                    for row in _table(driver, requests, rows)[:, 1]
                ]
            ).astype(np.float32)
        x = x - centred * x.mean(1, keepdims=True)
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon)
        return x * _floats(driver, scale, vectors * 8) + _floats(driver, shift, vectors * 8)

    return _stored(
        driver, [_rows(driver, source, 1 if requests else rows, vectors)], target, rows, vectors, compute
    )


def _combine(driver, _, blocks, buffers, ranks, sources, targets, share, count):
    assert blocks * 512 >= share * ranks >= count
    arrays = [driver.array(address, 1, count * 8)[0] for address in buffers[:ranks]]
    owner = np.arange(count * 8) // (share * 8)
    roles = [lambda rank: owner >= 0, lambda rank: (owner >= 0) & (rank == 0), lambda rank: owner == rank]

    def compute(*values):
        total = sum(np.where(roles[sources](rank), value, 0) for rank, value in enumerate(values))
        for rank, array in enumerate(arrays):
            np.copyto(array, total.astype(BF16), where=roles[targets](rank))

    return arrays, arrays, compute


def _fill(driver, _, rows, target, vectors, first_row, first_vector, seed, deviation):
    row, column = np.ogrid[first_row : first_row + rows, first_vector * 8 : (first_vector + vectors) * 8]
    uniform = np.sin(row * 12.9898 + column * 78.233 + seed) * 43758.5453 % 1
    return _stored(driver, [], target, rows, vectors, lambda: (uniform - 0.5) * 12**0.5 * deviation)


def _scale(driver, _, rows, weights, scales, vectors):
    view = _rows(driver, weights, rows, vectors)
    return [view], [view], lambda x: x * _floats(driver, scales, vectors * 8)


def _embed(driver, _, rows, target, table, ids, vocabulary, vectors):
    reads = [driver.array(ids, rows, 1, dtype=np.int32), _rows(driver, table, vocabulary, vectors)]
    return reads, [_rows(driver, target, rows, vectors)], lambda ids, table: table[ids[:, 0].astype(int)]


def _rms_normed(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _residual(
    driver, _, rows, addresses, scale, vectors, epsilon, count=1, owner=None, own_rows=None, switch=(0, 0)
):
    assert not any(switch)
    rows = own_rows or rows
    ranks = [
        [driver.array(at, rows, vectors * 8) if at else None for at in rank[:3]] for rank in addresses[:count]
    ]
    outputs = [_output(driver, rank[3:], rows, vectors) for rank in addresses[:count] if scale]
    owners = np.arange(rows)[:, None] % count

    written = [rank[2] for rank in ranks if rank[2] is not None]
    written += [array for arrays, _ in outputs for array in arrays]
    own = slice(None) if owner is None else slice(owner, None, count)

    def compute(*values):
        total = sum(values[::2]) + np.choose(owners, values[1::2])
        for rank, (_, _, summed) in enumerate(ranks):
            if summed is not None:
                np.copyto(summed[own], total[own].astype(BF16), where=(owners[own] == rank) | (not scale))
        for _, store in outputs:
            store(_rms_normed(total, epsilon) * _floats(driver, scale, vectors * 8), own)

    return [array for rank in ranks for array in rank[:2]], written, compute


def _order(driver, _, blocks, header, requests, step_rows, keys, values, chunk, ragged):
    first_row, past_row, first_new_row, past_rows, slots, *vectors = chunk

    def compute():
        ((count, has_gaps, *_),) = _table(driver, header, 1)
        first, last, cached, key_start = _table(driver, requests, count).T.astype(int)
        top, bottom = first.clip(first_row, past_row), (last + 1).clip(first_row, past_row)
        tables = [bottom - top, (bottom > top) * (cached + bottom - first)]
        tables += [
            pitch * at
            for pitch, at in zip(
                ragged[6:], (top - first_row, *[key_start + past_rows] * 2, top - first_row), strict=True
            )
        ]
        for index, table in enumerate(tables if slots else ()):
            dtype = np.int32 if index < 2 else np.int64
            driver.array(ragged[index], 1, slots, dtype=dtype)[0] = np.pad(table, (0, slots - count))
        for request in range(count * has_gaps):
            rows = np.arange(max(first[request], first_new_row), min(last[request] + 1, past_row))
            for view, width in zip((keys, values), vectors, strict=True):
                cache = _rows(driver, view, past_rows + past_row, width)
                cache[past_rows + key_start[request] + cached[request] + rows - first[request]] = cache[
                    past_rows + rows
                ]

    return [], [], compute


def _copy(driver, _, blocks, pieces, ctas):
    def compute():
        for piece in driver.array(pieces, blocks // ctas, 6, dtype=np.int64).tolist():
            _rows(driver, piece[:2], *piece[4:])[...] = (
                _rows(driver, piece[2:4], *piece[4:]) if piece[2] else 0
            )

    return [], [], compute


def _rotary(driver, _, rows, keys, values, queries, source, shape, step_rows):
    bias, scales, frequencies, kv_heads, heads, vectors, _, turned, epsilon, magnitude = shape[0]
    counts, half = (kv_heads, kv_heads, heads), turned * 8
    targets = [
        _rows(driver, *each)
        for each in zip((keys, values, queries), [rows] * 3, np.multiply(counts, vectors), strict=True)
    ]
    turns = driver.array(frequencies, 1, half, dtype=np.uint32) / 2**32

    def compute(x):
        rotation = magnitude * np.exp(2j * np.pi * _table(driver, step_rows, rows)[:, :1, None] * turns)
        x = (x + _floats(driver, bias, x.shape[1])).reshape(rows, -1, vectors * 8)
        for index, (part, target) in enumerate(
            zip(np.split(x, np.cumsum(counts[:2]), 1), targets, strict=True)
        ):
            if index != 1:
                if scales:
                    part = _rms_normed(part, epsilon) * _floats(
                        driver, scales + index * vectors * 16, vectors * 8
                    )
                pairs = (part[..., :half] + 1j * part[..., half : 2 * half]) * rotation
                part = np.concatenate([pairs.real, pairs.imag, part[..., 2 * half :]], axis=-1)
            target[...] = part.reshape(rows, -1)

    return [_rows(driver, source, rows, sum(counts) * vectors)], targets, compute


KERNELS = {
    "pointwise": _pointwise,
    "norm": _norm,
    "combine": _combine,
    "copy": _copy,
    "order": _order,
    "fill": _fill,
    "scale": _scale,
    "embed": _embed,
    "residual": _residual,
    "rotary": _rotary,
    "transpose": _transpose,
}
"""By the first word of the entry point. Each gives what it reads, what it writes, and its arithmetic."""
