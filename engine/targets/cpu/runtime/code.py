"""Loading object files into this process."""

import functools
import hashlib
import sys
import threading
from typing import Any

import llvmlite.binding as llvm

_libraries: dict[bytes, Any] = {}  # never unloaded: a worker may be running any of them
_lock = threading.Lock()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM's older linker maps code and constants apart, and aborts if they land over 2 GiB apart.
    # llvmlite has no other for Windows, so code for it is compiled to reach any address.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def addresses(binary: bytes, *names: str) -> list[int]:
    """The addresses of an object file's functions."""
    with _lock:
        if binary not in _libraries:
            builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
            for name in names:
                builder.export_symbol(name)
            _libraries[binary] = builder.link(_linker(), hashlib.sha256(binary).hexdigest())
        return [_libraries[binary][name] for name in names]
