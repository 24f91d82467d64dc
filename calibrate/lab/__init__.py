"""Measures a node within a time limit, for `ctaflow lab`.

Time on a real node is scarce, and any step may hang there. So the calling process never opens a GPU. It takes
a calibration's steps in the order that `agenda` gives, and hands each to a `worker` process that it can kill.
Other processes plan and compile the coming cases meanwhile. Every result is on disk before the next step
starts, and any text that could name the machine passes through `privacy` on its way there.
"""
