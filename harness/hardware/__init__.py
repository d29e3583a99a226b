"""The machine in, an Inventory with verified GPUs out."""

from harness.hardware.inventory import Gpu, Inventory, Node
from harness.hardware.verify import inspect

__all__ = ["Gpu", "Inventory", "Node", "inspect"]
