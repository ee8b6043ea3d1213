"""`layerline`, with CPU stages that wait for their next step as a GPU's do. It prints what came of that."""

import sys
import time

PROGRAM = [sys.executable, "-P", __file__]


def _main():
    from layerline.cli.main import main
    from layerline.engine.runtime.stage import Stage
    from layerline.worker.execution import cpu_affinity, step_loop
    from layerline.worker.execution.registry import StageRegistry
    from layerline.worker.transport import sender

    checked, receive = Stage._checked, StageRegistry.receive

    def reporting_checked(self, batch, hidden):
        if batch is self._expected:
            print("expected", flush=True)
        time.sleep(0.002)  # for the other stage to get ready in
        return checked(self, batch, hidden)

    def reporting_receive(self, step, *rest):
        if not step.ByteSize():
            print("warmed", flush=True)
        receive(self, step, *rest)

    Stage._checked, StageRegistry.receive = reporting_checked, reporting_receive
    step_loop.may_pin_threads = lambda *_: True
    (
        cpu_affinity._LEAST_CORES,
        cpu_affinity._LEAST_SHARE,
        cpu_affinity._POLL_SECONDS,
        sender._LONGEST_ITERATION_SECONDS,
    ) = (
        1,
        0,
        1,
        10,
    )
    main()


if __name__ == "__main__":
    _main()
