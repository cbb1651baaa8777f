"""Makes a warm process cheap to fork.

A fork shares its parent's pages until it writes to them. Its cost in time and memory is the page
tables that it copies, and the pages that it then touches.
"""

import contextlib
import ctypes
import gc
import itertools
import mmap
import re
from collections.abc import Iterator

POOL_BITS = 14  # CPython hands out small objects from pools of 16 KB, one size to a pool.
SMALL_SIZES = range(16, 513, 16)
MALLOC_SIZES = (65536, 16384, 4096, 2048, 1024, 512, 256, 128, 64, 24)
# This caps the filler for each size, in case the allocator behaves differently.
MAX_FILLER = 16 << 20
ARENA = 1 << 20  # CPython maps the memory for its pools in pieces of this size.
RESERVED_ARENAS = 48
HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25
PR_SET_THP_DISABLE = 41

_libc = ctypes.CDLL(None)
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_object_malloc = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(
    ("PyObject_Malloc", ctypes.pythonapi)
)


@contextlib.contextmanager
def contiguous_heap() -> Iterator[None]:
    """Keep the objects that the block makes in one range of addresses, which huge pages can cover.

    Arenas that are mapped on demand end up between the libraries that the block loads. So they are
    mapped beforehand, and one object in each holds it. Those that stay unused are freed afterwards.
    """
    size = 400  # An object of this size still comes from a pool.
    # A list that grew would move as it did so, and leave gaps between the arenas.
    filler = [b""] * (RESERVED_ARENAS * ARENA // size)
    for index in range(len(filler)):
        filler[index] = bytes(size)
    # Addresses rise within an arena, and each new arena lies below the last.
    holders = [later for earlier, later in itertools.pairwise(filler) if id(later) < id(earlier)]
    del filler
    yield
    holders.clear()


def prepare_for_forking() -> None:
    """Arrange the heap so that a fork copies few page tables and touches few pages."""
    gc.collect()
    gc.freeze()  # A collection in a fork would write to every inherited object.
    _fill_python_holes()
    _fill_malloc_holes()
    _use_huge_pages()
    _stop_making_huge_pages()


def _fill_python_holes() -> None:
    """Fill the gaps in CPython's heap, or each new object in a fork could copy a shared page."""
    for size in SMALL_SIZES:
        pool = from_this_pool = 0
        for _ in range(MAX_FILLER // size):
            previous, pool = pool, _object_malloc(size) >> POOL_BITS
            from_this_pool = from_this_pool + size if pool == previous else 0
            # This pool was almost empty, so no gap is left.
            if from_this_pool > 0.75 * (1 << POOL_BITS):
                break


def _fill_malloc_holes() -> None:
    """Fill the gaps in glibc's heap, by allocating until blocks come from its unused top."""
    if not hasattr(_libc, "mallinfo2"):
        return

    class Statistics(ctypes.Structure):
        _fields_ = (("others", ctypes.c_size_t * 9), ("top_size", ctypes.c_size_t))

    _libc.mallinfo2.restype = Statistics
    _libc.malloc_trim(0)
    top = _libc.sbrk(0) - _libc.mallinfo2().top_size
    for size in MALLOC_SIZES:
        for _ in range(MAX_FILLER // size):
            if _libc.malloc(size) >= top:
                break


def _use_huge_pages() -> None:
    """Merge the heap into 2 MB pages, which need one page-table entry each instead of 512.

    This needs Linux 6.1. Older kernels refuse the call, which is harmless.
    """
    with open("/proc/self/maps") as maps:
        regions = re.findall(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", maps.read(), re.M)
    resident = ctypes.create_string_buffer(HUGE_PAGE // mmap.PAGESIZE)
    for first, last in regions:
        start = -(-int(first, 16) // HUGE_PAGE) * HUGE_PAGE
        for address in range(start, int(last, 16) - HUGE_PAGE + 1, HUGE_PAGE):
            _libc.mincore(ctypes.c_size_t(address), ctypes.c_size_t(HUGE_PAGE), resident)
            # Merging a mostly empty range would add memory, and not save time.
            if resident.raw.count(1) > len(resident) // 2:
                _libc.madvise(address, HUGE_PAGE, MADV_COLLAPSE)


def _stop_making_huge_pages() -> None:
    """Disable new huge pages, each of which would cost a fork 2 MB for its first byte."""
    _libc.prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
