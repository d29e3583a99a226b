"""Finds the machine's cores, memory and GPUs, and tests that the GPUs work."""

from harness.hardware.inventory import Gpu, Inventory, Node
from harness.hardware.verify import inspect

__all__ = ["Gpu", "Inventory", "Node", "inspect"]
