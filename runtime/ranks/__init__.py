"""Gives each device a process of its own, which is called its rank.

The caller starts the ranks and talks to each through a private socket. The ranks map one another's memory
while a case is loaded. From then on only their GPUs talk to one another.
"""
