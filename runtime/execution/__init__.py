"""Turns a Plan into buffers, streams and CUDA graphs, and offers them as a callable pipeline or model.

Everything is loaded, allocated and packed before the first launch. A stage's kernel spins until its input
arrives, and a later allocation or module load could block behind it.
"""
