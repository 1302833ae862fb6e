"""Makes a large process quick to fork."""

import ctypes

import psutil

MADV_COLLAPSE = 25


def move_to_huge_pages():
    """A fork copies, and its exit frees, an entry for each page. With 500 MB of imports that takes 50 ms, or then 15.

    Linux before 6.1 turns the advice down, and forks are then only slower.
    """
    madvise = ctypes.CDLL(None).madvise
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-p" and region.path in ("[anon]", "[heap]"):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_COLLAPSE)
