"""The Plan that all three engines execute, and the lowering that makes it from a placement.

A placement only says which shards of which nodes go on which devices. The lowering fuses nodes into kernels,
adds the copies and collectives that the placement implies, and derives every dependency from the memory that
the operations touch. So no layout has to state its own communication, and none can forget a wait.
"""
