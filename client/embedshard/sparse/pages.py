"""Large arrays in compiled code. NumPy asks for huge pages, but numba does not, and pays in page faults."""

import mmap
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from embedshard.compiled import compiled

_LARGE = 1 << 22  # bytes; NumPy's threshold
_PAGE = mmap.PAGESIZE
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@compiled
def _advised(array: NDArray[Any]) -> NDArray[Any]:
    if array.nbytes >= _LARGE:
        address = np.int64(array.ctypes.data)
        _madvise(address - address % _PAGE, array.nbytes + address % _PAGE, _ADVICE)
    return array


@compiled
def _unchanged(array: NDArray[Any]) -> NDArray[Any]:
    return array


# Takes an array that was just allocated and not yet written, and returns it. Only Linux takes this advice, and on
# Windows code that names `madvise` cannot even be loaded.
on_huge_pages = _advised if _ADVICE else _unchanged
