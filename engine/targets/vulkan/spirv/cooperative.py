"""The instructions on cooperative matrices that `Fragment` describes."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import bfloat16, float16, float32, uint16, uint32
from engine.ir.program import Value
from engine.targets.vulkan.matrices import Fragment
from engine.targets.vulkan.spirv.lanes import Lanes
from engine.targets.vulkan.spirv.memory import WIDEST, Memory
from engine.targets.vulkan.spirv.module import SUBGROUP, Module

_ELEMENTS = {float16: "%f16", bfloat16: "%bf16", float32: "%f32"}


class Matrices:
    def __init__(self, module: Module, lanes: Lanes, memory: Memory) -> None:
        self._m, self._lanes, self._memory = module, lanes, memory
        self.types: dict[str, str] = {}  # of those scalars of the IR that are matrices

    def __call__(self, text: str, args: Sequence[Value]) -> list[str]:
        m, (verb, fragment) = self._m, Fragment.parse(text)
        kind, operands = self._type(fragment), map(self._lanes.scalar, args)
        match verb:
            case "length":
                return [m.compute("CooperativeMatrixLengthKHR", m.type(uint32), kind)]
            case "split":
                return self._split(fragment, next(operands))
            case "load":
                matrix = self._load(kind, *args)
            case "join":
                matrix = self._join(fragment, list(operands))
            case _:
                matrix = m.compute("CooperativeMatrixMulAddKHR", kind, *operands)
        self.types[matrix] = kind
        return [matrix]

    def _type(self, fragment: Fragment) -> str:
        m, (use, dtype, rows, columns, _) = self._m, fragment
        m.capabilities.add("CooperativeMatrixKHR")
        element = m.scalar(_ELEMENTS[dtype])
        sizes = " ".join(map(m.constant, (SUBGROUP, rows, columns, use)))
        name = f"{element}_matrix{use}_{rows}x{columns}"
        return m.declare(name, f"OpTypeCooperativeMatrixKHR {element} {sizes}")

    def _load(self, kind: str, address: Value, stride: Value, by_columns: Value) -> str:
        """The stride counts in what the pointer points at."""
        m, pointer = self._m, self._memory.shared(address, 1, 0, WIDEST)
        order = m.constant(by_columns.literal), m.constant(stride.literal // WIDEST)
        return m.compute("CooperativeMatrixLoadKHR", kind, pointer, *order, "NonPrivatePointer")

    def _split(self, fragment: Fragment, matrix: str) -> list[str]:
        m, element = self._m, _ELEMENTS[fragment.dtype]
        parts = [m.compute("CompositeExtract", element, matrix, n) for n in range(fragment.length)]
        if fragment.dtype.is_half:
            return [m.compute("Bitcast", m.type(uint16), part) for part in parts]
        return parts

    def _join(self, fragment: Fragment, parts: Sequence[str]) -> str:
        m, kind = self._m, self._type(fragment)
        if fragment.dtype.is_half:
            parts = [m.compute("Bitcast", _ELEMENTS[fragment.dtype], part) for part in parts]
        matrix = m.declare(f"{kind}_zeros", f"OpConstantNull {kind}")
        for number, part in enumerate(parts):
            matrix = m.compute("CompositeInsert", kind, part, matrix, number)
        return matrix
