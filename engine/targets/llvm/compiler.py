"""LLVM IR to an object file or to PTX.

llvmlite holds one global lock, so parallel compiles need processes. Run as a script, this file is
one: it imports nothing from the engine, and answers each line of JSON with a length and the code.
"""

import functools
import json
import sys
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def _machine(triple: str, processor: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    if triple.startswith("nvptx"):
        return target.create_target_machine(processor, features, opt=3)
    # The linker that Windows gets may put a kernel's constants any distance from its code.
    reloc, model = ("static", "large") if "-windows-" in triple else ("pic", "small")
    return target.create_target_machine(processor, features, opt=2, reloc=reloc, codemodel=model)


def compile_module(source: str, triple: str, processor: str, features: str) -> bytes:
    machine = _machine(triple, processor, features)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        # The IR's vectors are explicit, so LLVM's vectorizers would only cost time.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        with builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            llvm.NewPassManager._dispose(passes)  # llvmlite's `close` frees nothing here
            passes.detach()
        if triple.startswith("nvptx"):
            return str(machine.emit_assembly(module)).encode()
        return bytes(machine.emit_object(module))


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        code = compile_module(*json.loads(line))
        sys.stdout.buffer.write(len(code).to_bytes(8, "little") + code)
        sys.stdout.buffer.flush()
