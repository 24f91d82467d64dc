"""Defines the devices that a plan runs on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """A whole GPU, or an SM partition of one."""

    gpu: int
    sms: int
    partition: bool = False
