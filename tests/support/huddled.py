"""`layerline`, with CPU stages that wait for their laps as a GPU's do. It prints what came of that."""

import sys
import time

PROGRAM = [sys.executable, "-P", __file__]


def _main():
    from layerline.cli.main import main
    from layerline.engine.stage import Stage
    from layerline.worker import huddle, rhythm, step_loop
    from layerline.worker.stages import Stages

    checked, receive = Stage._checked, Stages.receive

    def reporting_checked(self, batch, hidden):
        if batch is self._expected:
            print("expected", flush=True)
        time.sleep(0.002)  # for the other stage to get ready in
        return checked(self, batch, hidden)

    def reporting_receive(self, step, *rest):
        if not step.ByteSize():
            print("warmed", flush=True)
        receive(self, step, *rest)

    Stage._checked, Stages.receive = reporting_checked, reporting_receive
    step_loop.may_huddle = lambda *_: True
    huddle._LEAST_CORES, huddle._LEAST_SHARE, huddle._POLL_SECONDS, rhythm._LONGEST_LAP_SECONDS = 1, 0, 1, 10
    main()


if __name__ == "__main__":
    _main()
