"""Loading object files into this process, for as long as they are in use."""

import functools
import itertools
import sys
import threading
import weakref
from typing import Any

import llvmlite.binding as llvm

_FILES_PER_LINKER = 64  # it keeps some memory for each, until it is dropped itself


class Library(dict[str, int]):
    """The addresses of an object file's functions. They hold for as long as this lives."""


_libraries: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_lock = threading.Lock()


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM's older linker maps code and constants apart, and aborts if they land over 2 GiB apart.
    # llvmlite has no other for Windows, so code for it is compiled to reach any address.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def _unload(linked: Any, linker: Any) -> None:
    """It takes the linker so as to end first."""
    linked.close()


def load(binary: bytes, *names: str) -> Library:
    with _lock:
        if (library := _libraries.get(binary)) is None:
            builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
            for name in names:
                builder.export_symbol(name)
            linker = _linker((number := next(_numbers)) // _FILES_PER_LINKER)
            linked = builder.link(linker, str(number))
            _libraries[binary] = library = Library({name: linked[name] for name in names})
            weakref.finalize(library, _unload, linked, linker).atexit = False
        return library
