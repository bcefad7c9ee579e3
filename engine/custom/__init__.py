"""Custom kernels: a small language over the kernel IR, where one function serves all devices."""

from engine.custom.decorator import CustomKernel, kernel
from engine.custom.elements import Element
from engine.custom.language import Language, Ref
from engine.custom.tiles import Tile

__all__ = ["CustomKernel", "Element", "Language", "Ref", "Tile", "kernel"]
