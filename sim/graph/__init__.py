"""What is computed, with nothing of devices: tensors, nodes and workloads."""
