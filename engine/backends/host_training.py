"""What the backends that train in host memory share."""

import numpy as np

from ..arrays import Floats
from ..graph.training_ops import View
from ..graph.training_program import TrainingProgram


class HostTraining:
    def __init__(self, program: TrainingProgram, memory: Floats) -> None:
        self.program, self.memory = program, memory
        self.parameters, self.gradients = np.zeros((2, program.parameters), np.float32)

    def read(self, view: View, slot: int, rows: int) -> Floats:
        return self.program.array(self.memory, view, slot, rows)[:, 0].copy()

    def write(self, view: View, slot: int, values: Floats) -> None:
        self.program.array(self.memory, view, slot, len(values))[:, 0] = values

    def set_parameters(self, parameters: Floats) -> None:
        self.parameters[:] = parameters

    def take_gradients(self) -> Floats:
        taken, self.gradients[:] = self.gradients.copy(), 0
        return taken
