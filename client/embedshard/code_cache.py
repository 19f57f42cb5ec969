"""Compiled code on disk, in the folder that numba chooses.

numba's own files fail in four ways. They outlive a change to a callee or a constant in another file. Processes that
compile at once can file one's code under another's signature or processor. A full disk or a damaged file is an error.
And so is having no folder to write to. Here a file that is not exactly right is only compiled again.
"""

import inspect
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

_LIBRARIES = ("llvmlite", "numba", "numpy")  # their versions stand for their code
_CHECKSUM_BYTES = 16


def keep_on_disk(dispatcher: Any) -> Any:
    """In place of `cache=True`."""
    with suppress(RuntimeError):  # no folder can be written
        dispatcher._cache = _Cache(dispatcher.py_func, dispatcher.targetoptions)
    return dispatcher


def fingerprint(function: Any) -> str:
    """The same in every process, and different if the function differs, or anything that it calls or reads."""
    return xxh3_64_hexdigest("\0".join(_parts(function, [], [])).encode())


def _parts(value: Any, attributes: list[str], callers: list[Any]) -> Iterator[str]:
    if isinstance(value, ModuleType):
        yield value.__name__
        if not (_in_library(value.__name__) or value in callers):
            for name in filter(vars(value).__contains__, attributes):
                yield from _parts(vars(value)[name], attributes, [*callers, value])
    elif isinstance(value, tuple):
        yield repr((type(value).__name__, len(value)))
        for element in value:
            yield from _parts(element, attributes, callers)
    elif isinstance(value, CodeType):  # not `marshal`: its formats depend on reference counts, or lack slices
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_flags
        variables = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        yield repr((value.co_code, value.co_exceptiontable, arguments, variables))
        yield from _parts(value.co_consts, attributes, callers)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.tolist()))
    elif not callable(value):
        yield repr(value)
    elif (
        isinstance(function := inspect.unwrap(value), FunctionType)
        and not _in_library(function.__module__)
        and function not in callers
    ):
        names, scope = _names(function.__code__), function.__globals__
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        used = (function.__defaults__, *cells, *(scope[name] for name in names if name in scope))
        yield function.__module__  # compiled code imports it by this name
        yield from _parts((function.__code__, *used), names, [*callers, function])
    else:
        yield getattr(value, "__name__", None) or repr(value)


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that it names, in inner functions too."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for constant in inner for name in _names(constant))]


class _Cache(FunctionCache):
    """One file for each signature and processor. Its checksum also covers all that the code was made from."""

    def __init__(self, function: FunctionType, options: dict[str, Any]) -> None:
        super().__init__(function)
        self._origin = repr((numba.__version__, np.__version__, sorted(options.items())))
        self._cache_file = self  # numba calls its `load` and `save`

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba's own first imports all that it can compile, and SciPy, which finished code does not need."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            file = self._path(key).read_bytes()
            checksum, code = file[:_CHECKSUM_BYTES], file[_CHECKSUM_BYTES:]
            if checksum == self._checksum(key, code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, data: Any) -> None:
        code = dumps(data)
        self._path(key).write_bytes(self._checksum(key, code) + code)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)

    def _path(self, key: Any) -> Path:
        return Path(
            self.cache_path, f"{self._impl.filename_base}.{xxh3_64_hexdigest(repr(key).encode())}.nbc"
        )

    def _checksum(self, key: Any, code: bytes) -> bytes:
        return xxh3_128_digest(repr((key, self._origin, fingerprint(self._py_func))).encode() + code)
