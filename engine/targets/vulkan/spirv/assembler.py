"""From SPIR-V's text to its words, for the instructions that the printer uses.

The text is what `spirv-as` takes, so that Khronos's tools can check it and this.
"""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict

_MAGIC, _VERSION = 0x07230203, 0x10500  # 1.5 is Vulkan 1.2's
_OPCODES = {
    **{"Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15},
    **{"ExecutionMode": 16, "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21},
    **{"TypeFloat": 22, "TypeVector": 23, "TypeArray": 28, "TypeStruct": 30, "TypePointer": 32},
    **{"TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43},
    **{"ConstantNull": 46, "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61},
    **{"Store": 62, "AccessChain": 65, "Decorate": 71, "MemberDecorate": 72},
    **{"CompositeConstruct": 80, "CompositeExtract": 81, "CompositeInsert": 82},
    **{"ConvertFToU": 109, "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112},
    **{"UConvert": 113, "SConvert": 114, "FConvert": 115, "ConvertUToPtr": 120, "Bitcast": 124},
    **{"SNegate": 126, "FNegate": 127, "IAdd": 128, "FAdd": 129, "ISub": 130, "FSub": 131},
    **{"IMul": 132, "FMul": 133, "UDiv": 134, "SDiv": 135, "FDiv": 136, "UMod": 137},
    **{"LogicalEqual": 164, "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167},
    **{"Select": 169, "IEqual": 170, "INotEqual": 171, "ULessThan": 176, "SLessThan": 177},
    **{"ULessThanEqual": 178, "SLessThanEqual": 179, "FOrdEqual": 180, "FUnordNotEqual": 183},
    **{"FOrdLessThan": 184, "FOrdLessThanEqual": 188, "ShiftRightLogical": 194},
    **{"ShiftRightArithmetic": 195, "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198},
    **{"BitwiseAnd": 199, "ControlBarrier": 224, "LoopMerge": 246, "SelectionMerge": 247},
    **{"Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253},
    **{"GroupNonUniformShuffleXor": 346, "TypeCooperativeMatrixKHR": 4456},
    **{"CooperativeMatrixLoadKHR": 4457, "CooperativeMatrixMulAddKHR": 4459},
    **{"CooperativeMatrixLengthKHR": 4460},
}
_NAMES = {
    # Capabilities
    **{"Shader": 1, "Float16": 9, "Float64": 10, "Int64": 11, "Int16": 22, "Int8": 39},
    **{"GroupNonUniform": 61, "GroupNonUniformShuffle": 65, "StorageBuffer16BitAccess": 4433},
    **{"StorageBuffer8BitAccess": 4448, "DenormPreserve": 4464, "SignedZeroInfNanPreserve": 4466},
    **{"RoundingModeRTE": 4467, "VulkanMemoryModel": 5345, "PhysicalStorageBufferAddresses": 5347},
    **{"WorkgroupMemoryExplicitLayoutKHR": 4428},
    **{"WorkgroupMemoryExplicitLayout8BitAccessKHR": 4429},
    **{"WorkgroupMemoryExplicitLayout16BitAccessKHR": 4430, "CooperativeMatrixKHR": 6022},
    **{"BFloat16TypeKHR": 5116, "BFloat16CooperativeMatrixKHR": 5118},
    # Storage classes
    **{"Input": 1, "Uniform": 2, "Workgroup": 4, "Function": 7, "PushConstant": 9},
    **{"PhysicalStorageBuffer": 5349},
    # Decorations
    **{"Block": 2, "ArrayStride": 6, "BuiltIn": 11, "Restrict": 19, "Aliased": 20},
    **{"NonWritable": 24, "Binding": 33, "DescriptorSet": 34, "Offset": 35, "NoContraction": 42},
    **{"NoSignedWrap": 4469},
    # Built-in variables
    **{"WorkgroupId": 26, "LocalInvocationIndex": 29, "SubgroupId": 40},
    **{"SubgroupLocalInvocationId": 41},
    # GLSL.std.450's functions
    **{"RoundEven": 2, "Trunc": 3, "FAbs": 4, "SAbs": 5, "Floor": 8, "Ceil": 9, "Exp2": 29},
    **{"Log2": 30, "Sqrt": 31, "InverseSqrt": 32, "UMin": 38, "SMin": 39, "UMax": 41},
    **{"SMax": 42, "Fma": 50},
    # The rest
    **{"PhysicalStorageBuffer64": 5348, "GLSL450": 1, "Vulkan": 3, "GLCompute": 5, "None": 0},
    **{"DontUnroll": 2, "Aligned": 2, "NonPrivatePointer": 32, "Aligned|NonPrivatePointer": 34},
    **{"BFloat16KHR": 0},
}
# Some have the names of capabilities, with other numbers.
_MODES = {
    **{"LocalSize": 17, "DenormPreserve": 4459, "SignedZeroInfNanPreserve": 4461},
    "RoundingModeRTE": 4462,
}
_UNTYPED = ("OpType", "OpLabel", "OpExtInstImport")  # those whose result has no type before it


def assemble(text: str) -> bytes:
    numbers: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)
    words: list[int] = []
    for line in text.splitlines():
        name, *operands = line.split()
        if name[0] == "%":
            result, (_, name, *operands) = name, operands
            operands.insert(0 if name.startswith(_UNTYPED) else 1, result)
        start, names = len(words), _MODES if name == "OpExecutionMode" else _NAMES
        words.append(_OPCODES[name[2:]])
        for operand in operands:
            if operand[0] == "%":
                words.append(numbers[operand])
            elif operand[0] == '"':
                letters = operand[1:-1].encode() + bytes(4)
                words += struct.unpack_from(f"<{len(letters) // 4}I", letters)
            else:
                words.append(names[operand] if operand in names else int(operand.lstrip("!"), 0))
        words[start] |= len(words) - start << 16
    return struct.pack(f"<{5 + len(words)}I", _MAGIC, _VERSION, 0, len(numbers) + 1, 0, *words)
