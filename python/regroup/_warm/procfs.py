"""What Linux knows about this process. Where it will not say or do a thing, warm starts go on without."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from . import openmp

try:
    import ctypes

    libc: Any = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_void_p
    libc.sbrk.argtypes = [ctypes.c_long]
    libc.prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]
except (ImportError, AttributeError):
    libc = None

_PR_SET_MM, _PR_SET_MM_MAP, _PR_SET_CHILD_SUBREAPER = 35, 14, 36
_OMP_PAUSE_SOFT = 1
_MADV_COLLAPSE = 25
_PAGE, _HUGE = os.sysconf("SC_PAGE_SIZE"), 2 << 20
#: The kernel reads from these for as long as the process lives.
_shown: list[object] = []


def fork() -> int:
    # Python warns of any thread, but a package that starts one of Python's is kept out, and native pools expect forks.
    with warnings.catch_warnings(), openmp.settings_in_place():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def descriptors() -> dict[int, str]:
    """The open descriptors, and what each is open on."""
    found = {}
    for name in os.listdir("/proc/self/fd" if os.path.exists("/proc/self/fd") else "/dev/fd"):
        with suppress(OSError):
            os.fstat(int(name))
            found[int(name)] = "a file"
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def mapped_files() -> set[str]:
    try:
        with open("/proc/self/maps", "rb") as file:
            return {os.fsdecode(line[line.index(b"/") : -1]) for line in file if b"/" in line}
    except OSError:
        return set()


def use_huge_pages() -> None:
    """Puts the heap in huge pages, with which a fork is much quicker to make, and to end. It needs Linux 6.1."""
    if libc is None:
        return
    with suppress(OSError), open("/proc/self/maps", "rb") as file, open("/proc/self/pagemap", "rb", 0) as pages:
        for span, access, *_, name in (line.split(None, 5) for line in file.readlines()):
            if access != b"rw-p" or name.strip() not in (b"0", b"[heap]"):
                continue
            start, end = (int(address, 16) for address in span.split(b"-"))
            for first in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                # The last byte of each entry says whether the page is in memory. A huge page would fill the gaps.
                entries = os.pread(pages.fileno(), _HUGE // _PAGE * 8, first // _PAGE * 8)[7::8]
                if entries.count(0) < len(entries) // 8:
                    libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(_HUGE), _MADV_COLLAPSE)


def end_openmp_threads() -> None:
    """Call it before a fork, in which GNU OpenMP would wait for ever for its threads. It starts new ones as needed."""
    # The list of mappings takes milliseconds to read.
    if libc is None or not os.path.exists("/proc/self/task") or len(os.listdir("/proc/self/task")) == 1:
        return
    for path in mapped_files():
        if os.path.basename(path).startswith("libgomp"):
            with suppress(OSError, AttributeError):
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def has_idle_core() -> bool:
    """Whether this process runs without keeping another waiting."""
    try:
        with open("/proc/loadavg", "rb") as file:
            runnable = int(file.read().split()[3].partition(b"/")[0])
    except OSError:
        return True
    return runnable <= len(os.sched_getaffinity(0))


def adopt_orphans() -> None:
    if libc is not None:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, None, 0, 0)


def show(command: Iterable[str], variables: Iterable[str]) -> None:
    """Sets `/proc/self/cmdline` and `environ`, which otherwise show those of the template."""
    if libc is None:
        return
    with suppress(OSError), open("/proc/self/stat", "rb") as file:
        # Numbered as in proc(5).
        stat = [b""] * 3 + file.read().rpartition(b")")[2].split()
        line, block = (b"".join(os.fsencode(word) + b"\0" for word in words) for words in (command, variables))
        text = ctypes.create_string_buffer(line + block)
        _shown.append(text)
        first = ctypes.addressof(text)
        middle, last = first + len(line), first + len(line) + len(block)
        kept = [int(stat[field]) for field in (26, 27, 45, 46, 47)]
        # struct prctl_mm_map. Unlike the calls that set one field, this one needs no privilege.
        layout = struct.pack("12QIi", *kept, libc.sbrk(0), int(stat[28]), first, middle, middle, last, 0, 0, -1)
        libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout), 0)
