"""The text of a module with one function. Types, constants and capabilities appear on first use."""

from __future__ import annotations

import functools
import itertools

from engine.base.dtypes import DType, Scalar, bool_, encode, float32, float64, int32
from engine.base.errors import DeviceError
from engine.ir.target import Target
from engine.runtime.plan import ENTRY

WORKGROUP, SUBGROUP = 2, 3  # scopes
# Integers have no sign, which is each instruction's business. 16-bit floats are carried as bits.
_SCALARS = {
    "%bool": ("OpTypeBool",),
    "%u8": ("OpTypeInt 8 0", "Int8", "StorageBuffer8BitAccess"),
    "%u16": ("OpTypeInt 16 0", "Int16", "StorageBuffer16BitAccess"),
    "%u32": ("OpTypeInt 32 0",),
    "%u64": ("OpTypeInt 64 0", "Int64"),
    "%bf16": ("OpTypeFloat 16 BFloat16KHR", "BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"),
    "%f16": ("OpTypeFloat 16", "Float16"),
    "%f32": ("OpTypeFloat 32",),
    "%f64": ("OpTypeFloat 64", "Float64"),
}
_EXTENSIONS = {
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "WorkgroupMemoryExplicitLayoutKHR": "SPV_KHR_workgroup_memory_explicit_layout",
}
# Without these a driver may take it that no number is infinite or NaN, flush subnormal ones, and
# round as it likes. Each, with a width after it, is a feature of the target. Some drivers need the
# same for several widths, so a module asks for all that it can have.
FLOAT_MODES = [
    *itertools.product(
        ("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE"), (16, 32, 64)
    )
]


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.capabilities = {"Shader", "PhysicalStorageBufferAddresses"}
        self._declarations: dict[str, str] = {}
        self._decorations: list[str] = []
        self._interface: list[str] = []
        self._locals: list[str] = []
        self._code: list[str] = []
        self._numbers = itertools.count()

    # Declarations

    def declare(self, name: str, definition: str, *decorations: str) -> str:
        """A decoration that starts with a number is that member's."""
        if name not in self._declarations:
            self._declarations[name] = definition
            for each in decorations:
                verb = "OpMemberDecorate" if each[0].isdigit() else "OpDecorate"
                self._decorations.append(f"{verb} {name} {each}")
        return name

    def scalar(self, name: str) -> str:
        if name not in self._declarations:
            if name == "%f64" and not self.target.has("fp64"):
                raise DeviceError(
                    f"{self.target.processor} has no float64; cast to float32, or use the CPU"
                )
            self._declarations[name], *capabilities = _SCALARS[name]
            self.capabilities.update(capabilities)
        return name

    def type(self, dtype: DType) -> str:
        return self.scalar(_type_name(dtype))

    def vector(self, element: str, count: int) -> str:
        definition = f"OpTypeVector {self.scalar(element)} {count}"
        return element if count == 1 else self.declare(f"{element}x{count}", definition)

    def pointer(self, storage: str, kind: str) -> str:
        return self.declare(f"{kind}_in_{storage}", f"OpTypePointer {storage} {kind}")

    def constant(self, number: Scalar, dtype: DType = int32) -> str:
        kind = self.type(dtype)
        if dtype is bool_:
            return self.declare(f"%{bool(number)}", f"OpConstant{bool(number)} {kind}")
        bits = _bits(repr(number), dtype) if dtype.is_floating_point else int(number)
        bits %= 1 << dtype.bits
        if (name := f"{kind}_{bits:#x}") not in self._declarations:
            words = (f"!{bits >> at & 0xFFFFFFFF:#x}" for at in range(0, dtype.bits, 32))
            self.declare(name, f"OpConstant {kind} {' '.join(words)}")
        return name

    def variable(self, name: str, storage: str, kind: str, *decorations: str) -> str:
        """One of the module's."""
        if name not in self._declarations:
            self._interface.append(name)
            self.declare(name, f"OpVariable {self.pointer(storage, kind)} {storage}", *decorations)
        return name

    def local(self, kind: str) -> str:
        name = self.name()
        self._locals.append(f"{name} = OpVariable {self.pointer('Function', kind)} Function")
        return name

    # Code

    def name(self) -> str:
        return f"%{next(self._numbers)}"

    def add(self, line: str) -> None:
        self._code.append(line)

    def compute(self, op: str, kind: str, *operands: object, decoration: str = "") -> str:
        name = self.name()
        self._code.append(f"{name} = Op{op} {kind} {' '.join(map(str, operands))}")
        if decoration:
            self._decorations.append(f"OpDecorate {name} {decoration}")
        return name

    def element(self, storage: str, kind: str, variable: str, *indices: str) -> str:
        """A pointer to it."""
        return self.compute("AccessChain", self.pointer(storage, kind), variable, *indices)

    def label(self, name: str) -> None:
        self._code.append(f"{name} = OpLabel")

    def text(self, threads: int) -> str:
        modes = [(mode, bits) for mode, bits in FLOAT_MODES if self.target.has(f"{mode}{bits}")]
        capabilities = self.capabilities | {mode for mode, _ in modes}
        if has_model := self.target.has("memory_model"):
            capabilities.add("VulkanMemoryModel")
        lines = [
            *(f"OpCapability {name}" for name in sorted(capabilities)),
            *(f'OpExtension "{x}"' for name, x in _EXTENSIONS.items() if name in capabilities),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            f"OpMemoryModel PhysicalStorageBuffer64 {'Vulkan' if has_model else 'GLSL450'}",
            f'OpEntryPoint GLCompute %main "{ENTRY}" {" ".join(self._interface)}',
            f"OpExecutionMode %main LocalSize {threads} 1 1",
            *(f"OpExecutionMode %main {mode} {bits}" for mode, bits in modes),
            *self._decorations,
            *(f"{name} = {definition}" for name, definition in self._declarations.items()),
            "%void = OpTypeVoid",
            "%signature = OpTypeFunction %void",
            "%main = OpFunction %void None %signature",
            "%start = OpLabel",
            *self._locals,
            *self._code,
            "OpReturn",
            "OpFunctionEnd",
        ]
        return "\n".join(lines) + "\n"


@functools.cache
def _type_name(dtype: DType) -> str:
    return {bool_: "%bool", float32: "%f32", float64: "%f64"}.get(dtype, f"%u{dtype.bits}")


@functools.lru_cache(1024)
def _bits(number: str, dtype: DType) -> int:
    """The number is text, by which the cache tells the two zeros apart."""
    return int(encode(float(number), dtype).view(f"uint{dtype.bits}"))
