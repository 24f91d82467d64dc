"""What is computed, with nothing of devices: tensors, nodes and workloads.

A Workload becomes a Graph, which is a list of nodes on named tensors with a row for each token. Each node
states its weights, its FLOP, the axes along which it may be sharded, and a NumPy reference. A shard of a node
is the same node on narrower tensors. So any layout can be executed on a CPU and compared with the unsharded
result, and no strategy needs to know what a model computes.
"""
