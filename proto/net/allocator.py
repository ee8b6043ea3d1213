"""Tunes glibc's allocator for large messages."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameters
_USUAL_MESSAGE_BYTES = 2 << 20


def keep_message_buffers() -> None:
    """By default each copy of a megabyte message is mapped, faulted in and unmapped again."""
    _set({_MMAP_THRESHOLD: 2 * _USUAL_MESSAGE_BYTES, _TRIM_THRESHOLD: 16 << 20})


def expect_messages_of(size: int) -> None:
    """Keeping larger buffers too doubles their speed, for up to a few hundred megabytes that are not given back."""
    if size > _USUAL_MESSAGE_BYTES:
        _set({_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20})


def _set(parameters: dict[int, int]) -> None:
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for parameter, value in parameters.items():
            libc.mallopt(parameter, value)
