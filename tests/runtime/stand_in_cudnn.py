"""The part of cuDNN's front end that the runtime calls, in NumPy, as its manual defines attention."""

import itertools
from types import SimpleNamespace

import numpy as np


class Cudnn:
    data_type = SimpleNamespace(BFLOAT16="bf16", FLOAT="fp32")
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
    _uids = itertools.count(1)

    def __init__(self, dim=None, stride=None):
        self.dim, self.stride, self._uid = dim, stride, next(self._uids)

    def get_uid(self):
        return self._uid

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
        assert "use_padding_mask" not in options, "the mask would slow the baselines"
        self._tensors, self._options = (q, k, v, _Tensor()), SimpleNamespace(**options)
        return self._tensors[-1], None

    def build(self, _):
        self._library.built.append(tuple(tensor.dim[2] for tensor in self._tensors[:2]))

    def get_workspace_size(self):
        return 64

    def execute(self, addresses, workspace, handle):
        driver, options = self._library.driver, self._options
        assert all(type(address) is int and address % 16 == 0 for address in addresses.values())
        (_, _, rows, _), (_, _, seen, _) = self._tensors[0].dim, self._tensors[1].dim
        *inputs, output = (
            driver.array(
                addresses[tensor.get_uid()], count, tensor.dim[1] * tensor.stride[1], tensor.stride[2]
            )
            for tensor, count in zip(self._tensors, (rows, seen, seen, rows), strict=True)
        )
        offset = seen - rows if options.diagonal_alignment == "bottom right" else 0
        behind = np.arange(rows)[:, None] + offset - np.arange(seen)
        visible = (behind >= -options.diagonal_band_right_bound) & (
            behind < (options.diagonal_band_left_bound or seen)
        )

        def compute(*flat):
            heads = self._tensors[0].dim[1]
            q, k, v = (
                x.reshape(len(x), tensor.dim[1], -1).repeat(heads // tensor.dim[1], axis=1)
                for x, tensor in zip(flat, self._tensors, strict=False)
            )
            weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * options.attn_scale) * visible
            return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(rows, -1)

        driver.submit("cudnn", self._library.streams[handle], inputs, [output], compute, workspace=workspace)
