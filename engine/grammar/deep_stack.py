"""llguidance compiles by recursion. On an ordinary stack, a long chain of rules would crash the whole process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 255 << 20  # address space, not memory; ample for the sizes that lark.py and gbnf.py let through
_STARTING = threading.Lock()  # the stack size is a setting of the whole process


def on_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _STARTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
