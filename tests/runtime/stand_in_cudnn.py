"""The part of cuDNN's front end that the runtime calls, in NumPy, as its manual defines attention."""

from types import SimpleNamespace

import numpy as np


class Cudnn:
    data_type = SimpleNamespace(BFLOAT16="bf16", FLOAT="fp32", INT32=np.int32, INT64=np.int64)
    diagonal_alignment = SimpleNamespace(TOP_LEFT="top left", BOTTOM_RIGHT="bottom right")
    heur_mode = SimpleNamespace(A="a", FALLBACK="fallback")

    def __init__(self, driver):
        self.driver, self.streams, self.built = driver, [], []

    def create_handle(self):
        self.streams.append(None)
        return len(self.streams) - 1

    def set_stream(self, handle, stream):
        self.streams[handle] = self.driver._streams[stream]

    def pygraph(self, **options):
        assert "kernel_cache" not in options, "graphs of different lengths can't share a kernel"
        return _Graph(self)


class _Tensor:
    offsets = None

    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type = dim, stride, data_type

    def set_uid(self, uid):
        self.uid = uid

    def set_ragged_offset(self, offsets):
        self.offsets = offsets

    def set_output(self, _):
        return self

    def set_dim(self, dim):
        self.dim = dim
        return self

    def set_stride(self, stride):
        self.stride = stride


class _Graph:
    tensor = _Tensor

    def __init__(self, library):
        self._library = library

    def sdpa(self, q, k, v, **options):
        assert options.get("use_padding_mask", False) == bool(q.offsets), "a mask would slow exact shapes"
        self._tensors, self._options = (q, k, v, _Tensor()), SimpleNamespace(**options)
        return self._tensors[-1], None

    def build(self, _):
        self._library.built.append(tuple(tensor.dim[2] for tensor in self._tensors[:2]))

    def get_workspace_size(self):
        return 64

    def execute(self, addresses, workspace, handle):
        driver, options = self._library.driver, self._options
        assert all(type(address) is int and address % 16 == 0 for address in addresses.values())
        stream, (requests, _, *most) = (
            self._library.streams[handle],
            self._tensors[0].dim[:2] + [each.dim[2] for each in self._tensors[:2]],
        )

        def table(tensor):
            return driver.array(addresses[tensor.uid], 1, requests, dtype=tensor.data_type)[0].tolist()

        def views(request, rows, seen):
            for tensor, count in zip(self._tensors, (rows, seen, seen, rows), strict=True):
                offset = table(tensor.offsets)[request] if tensor.offsets else request * tensor.stride[0]
                width = tensor.dim[1] * tensor.stride[1]
                yield driver.array(addresses[tensor.uid] + 2 * offset, count, width, tensor.stride[2])

        def ragged():
            for request, counts in enumerate(
                zip(table(options.seq_len_q), table(options.seq_len_kv), strict=True)
            ):
                assert (np.array(counts) <= most).all()
                if counts[0]:
                    *inputs, output = views(request, *counts)
                    output[...] = self._attend(*(each.astype(np.float32) for each in inputs))

        if self._tensors[0].offsets:
            driver.submit("cudnn", stream, [], [], ragged, workspace=workspace)
            return
        for *inputs, output in (views(request, *most) for request in range(requests)):
            driver.submit("cudnn", stream, inputs, [output], self._attend, workspace=workspace)

    def _attend(self, *flat):
        options, heads, (rows, seen) = self._options, self._tensors[0].dim[1], map(len, flat[:2])
        offset = seen - rows if options.diagonal_alignment == "bottom right" else 0
        behind = np.arange(rows)[:, None] + offset - np.arange(seen)
        visible = (behind >= -options.diagonal_band_right_bound) & (
            behind < (options.diagonal_band_left_bound or seen)
        )
        q, k, v = (
            x.reshape(len(x), tensor.dim[1], -1).repeat(heads // tensor.dim[1], axis=1)
            for x, tensor in zip(flat, self._tensors, strict=False)
        )
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * options.attn_scale) * visible
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(rows, -1)
