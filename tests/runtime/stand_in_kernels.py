"""The small kernels in NumPy, on the arguments that their launches pack."""

import ml_dtypes
import numpy as np

BF16, FP8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)


def _rows(driver, view, rows, vectors):
    return driver.array(view[0], rows, vectors * 8, view[1] * 8)


def _floats(driver, address, count):
    return driver.array(address, 1, count, dtype=np.float32) if address else 0


def _output(driver, words, rows, vectors):
    """The arrays that the struct `Output` writes, and its `store`."""
    if len(words) == 2:
        target = _rows(driver, words, rows, vectors)
        return [target], lambda x: np.copyto(target, x.astype(BF16))
    fields = np.array(words, np.uint64).view("u8, u4, f4, u8, u8, u4, u4").item()
    first, pitch, inverse_scale, scales, transposed, scales_pitch, transposed_pitch = fields
    target, blocks = driver.array(first, rows, vectors * 8, pitch * 8, FP8), vectors // 16
    layouts = [driver.array(scales, rows, blocks, scales_pitch, np.float32)] if scales else []
    if transposed:
        layouts.append(driver.array(transposed, blocks, rows, transposed_pitch, np.float32).T)

    def store(x):
        for layout in layouts:
            layout[...] = abs(x).reshape(rows, blocks, 128).max(2) / 448
        scaled = x / np.repeat(layouts[0], 128, 1) if layouts else x * inverse_scale
        target[...] = np.clip(scaled, -448, 448).astype(FP8)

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


def _norm(driver, _, rows, target, source, scale, shift, vectors, centred, epsilon):
    def compute(x):
        x = x - centred * x.mean(1, keepdims=True)
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon)
        return x * _floats(driver, scale, vectors * 8) + _floats(driver, shift, vectors * 8)

    return _stored(driver, [_rows(driver, source, rows, vectors)], target, rows, vectors, compute)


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


def _residual(driver, _, rows, addresses, scale, vectors, epsilon, count=1):
    ranks = [
        [driver.array(at, rows, vectors * 8) if at else None for at in rank[:3]] for rank in addresses[:count]
    ]
    outputs = [_output(driver, rank[3:], rows, vectors) for rank in addresses[:count] if scale]
    owners = np.arange(rows)[:, None] % count

    def compute(*values):
        total = sum(values[::2]) + np.choose(owners, values[1::2])
        for rank, (_, _, summed) in enumerate(ranks):
            if summed is not None:
                np.copyto(summed, total.astype(BF16), where=(owners == rank) | (not scale))
        for _, store in outputs:
            store(_rms_normed(total, epsilon) * _floats(driver, scale, vectors * 8))

    writes = [rank[2] for rank in ranks if rank[2] is not None]
    writes += [array for arrays, _ in outputs for array in arrays]
    return [array for rank in ranks for array in rank[:2]], writes, compute


def _rotary(driver, _, rows, keys, values, queries, source, shape, first_position):
    bias, scales, frequencies, kv_heads, heads, vectors, _, turned, epsilon, magnitude = shape[0]
    counts, half = (kv_heads, kv_heads, heads), turned * 8
    targets = [
        _rows(driver, *each)
        for each in zip((keys, values, queries), [rows] * 3, np.multiply(counts, vectors), strict=True)
    ]
    turns = driver.array(frequencies, 1, half, dtype=np.uint32) / 2**32
    rotation = magnitude * np.exp(2j * np.pi * (first_position + np.arange(rows))[:, None, None] * turns)

    def compute(x):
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
    "fill": _fill,
    "scale": _scale,
    "embed": _embed,
    "residual": _residual,
    "rotary": _rotary,
    "transpose": _transpose,
}
"""By the first word of the entry point. Each gives what it reads, what it writes, and its arithmetic."""
