"""POSIX semaphores in memory that processes share. Python's own need a name in /dev/shm."""

import ctypes
import mmap
import time

SEMAPHORE_BYTES = 64  # a cache line, and more than any `sem_t`

_libc = ctypes.CDLL(None)


class Semaphore:
    """What a process wrote before `post` is visible to the one that takes it. Only sleepers cost a system call."""

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory, offset))

    def create(self) -> None:
        """By one process, before any uses it."""
        _libc.sem_init(self._pointer, True, 0)

    def post(self) -> None:
        _libc.sem_post(self._pointer)

    def take(self, spin_seconds: float, sleep_seconds: float) -> bool:
        """False if there was no post in time, or a signal came first."""
        end = time.perf_counter() + spin_seconds
        while time.perf_counter() < end:
            if not _libc.sem_trywait(self._pointer):
                return True
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(sleep_seconds * 1e9), 10**9))
        return not _libc.sem_timedwait(self._pointer, deadline)
