"""Refuse what cannot fit in memory, before any of it is allocated."""

import math
import os

import torch


def capacity(device: torch.device) -> float:
    """All of the device's memory, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if os.name != "posix":
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def require_memory(what: str, size: float, device: torch.device, advice: str) -> None:
    if size > (limit := capacity(device)):
        raise ValueError(
            f"{what} needs about {gigabytes(size)}, but the memory holds {gigabytes(limit)}; "
            f"{advice}"
        )
