"""`layerline`, on a machine that goes wrong in the way that a file says: `faulty.py FILE ARGUMENTS...`."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

POISON = [777] * 8  # a prompt
# Even with no fault. Answers that stream all through a test then leave the processor idle, as they would with a GPU.
_STEP_SECONDS = 0.005


def program(control):
    return [sys.executable, "-P", __file__, str(control)]


def paced():
    """With no fault, ever."""
    return program(os.devnull)


def _main():
    from layerline.cli.main import main
    from layerline.engine.backends.cpu.backend import CpuExecutable
    from layerline.engine.errors import BackendError
    from layerline.engine.runtime.stage import Stage

    control, sound_run, true_time = Path(sys.argv.pop(1)), CpuExecutable.run, time.time

    def fault():
        return control.read_text() if control.exists() else ""

    def run(self, batch, hidden, segment=0):
        # Any of its rows will do, since the scheduler may cut the prompt anywhere. Other prompts start otherwise.
        poisoned = (batch.tokens == POISON[0]) & (batch.row_positions < len(POISON))
        values, is_poisoned = sound_run(self, batch, hidden, segment), poisoned.any()
        match fault():
            case "nan":
                values[:] = float("nan")
            case "lost":
                raise BackendError("the device has fallen off the bus")
            case "hang":
                time.sleep(3600)
            case "slow":  # once, and holding the GIL
                ctypes.PyDLL(None).sleep(4)
                control.unlink()
            case "crawl":
                time.sleep(0.01 * batch.rows)
            case "poison raises" if is_poisoned:
                raise BackendError("the kernel has failed")
            case "poison gives nan" if is_poisoned:
                values[poisoned] = float("nan")
            case "poison kills" if is_poisoned:
                os.kill(os.getpid(), signal.SIGKILL)
        return values

    def forward(*arguments, sound_forward=Stage.forward):
        time.sleep(_STEP_SECONDS)
        return sound_forward(*arguments)

    CpuExecutable.run, Stage.forward = run, forward
    if fault().startswith("clock "):
        skew = float(fault().split()[1])
        time.time = lambda: true_time() + skew
    if fault() == "vulkan":
        from layerline.engine.backends.vulkan.gpu import Gpu, vk

        def wait(*arguments, sound_wait=Gpu._wait):
            result = sound_wait(*arguments)
            if fault() != "vulkan lost":
                return result
            control.unlink()  # once
            return vk.VK_ERROR_DEVICE_LOST

        Gpu._wait = wait
    main()


if __name__ == "__main__":
    _main()
