"""The ops of training, forward and backward. `backends/reference/training.py` is their specification.

Unlike the ops of inference they keep no cache and overwrite no input, since the backward pass needs those again. All
values are F32. The gradient of x is called dx, and that of an op's result dy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar, NamedTuple, Self

from ..arrays import Floats
from .ops import Projection
from .rope import Rope
from .tensors import Tensor


class Rows(IntEnum):
    """What a value has a row for. Kernels know these by number."""

    TOKENS = 0  # of the micro-batch
    JOBS = 1  # a token on one of its experts, sorted by expert
    PIECE = 2  # some of the tokens that have a target


class Value(NamedTuple):
    """Activations or their gradients, [rows, width]."""

    number: int
    width: int
    rows: Rows = Rows.TOKENS
    offset: int = 0  # in floats, once it has a place in memory
    is_kept: bool = False  # from the forward pass to the backward pass, so each micro-batch in flight has its own


class View(NamedTuple):
    """[rows, groups, size] of a value. Its groups begin at column `start`, and are `step` columns apart."""

    value: Value
    start: int
    size: int
    groups: int = 1
    step: int = 0
    adds: bool = False  # of a result: it is added to what is there

    @classmethod
    def of(cls, value: Value) -> "View":
        return cls(value, 0, value.width)

    @property
    def width(self) -> int:
        return self.groups * self.size

    def columns(self, start: int, width: int) -> "View":
        if (start, width) == (0, self.width):
            return self
        assert self.groups == 1 and start + width <= self.size
        return View(self.value, self.start + start, width)

    def grouped(self, size: int) -> "View":
        if size == self.size:
            return self
        assert self.groups == 1 or self.step == self.size
        return View(self.value, self.start, size, self.width // size, size)


@dataclass(frozen=True)
class LowRank:
    """The LoRA matrices of a `Linear`, as a part of a stage's vector of parameters.

    The part is A, [weights x rank, inputs], and then the transposes of each weight's B side by side, [rank, outputs].
    """

    names: tuple[str, ...]  # of the weights
    inputs: int
    outputs: tuple[int, ...]
    rank: int
    scale: float
    offset: int

    @property
    def ranks(self) -> int:
        return len(self.names) * self.rank

    @property
    def b_offset(self) -> int:
        return self.offset + self.ranks * self.inputs

    @property
    def end(self) -> int:
        return self.b_offset + self.rank * sum(self.outputs)

    def matrices(self, vector: Floats) -> list[tuple[Floats, Floats]]:
        """Each weight's A, [rank, inputs], and B, [outputs, rank], as views of the parameters or their gradients."""
        a = vector[self.offset : self.b_offset].reshape(-1, self.rank, self.inputs)
        b = vector[self.b_offset : self.end].reshape(self.rank, -1).T
        return [(a[at], b[sum(self.outputs[:at]) :][:rows]) for at, rows in enumerate(self.outputs)]


def outputs_of(projection: Projection) -> int:
    """For experts, of one."""
    return (*projection.weight.shape, 1)[1]


@dataclass(frozen=True)
class _Op:
    results: ClassVar[tuple[str, ...]] = ("out",)  # the fields that it writes

    @property
    def views(self) -> dict[str, View]:
        return {name: view for name, view in vars(self).items() if isinstance(view, View)}

    @property
    def reads(self) -> list[Value]:
        return [view.value for name, view in self.views.items() if name not in self.results]

    @property
    def writes(self) -> list[Value]:
        return [view.value for name, view in self.views.items() if name in self.results]

    def with_values(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, **{name: view._replace(value=change(view.value)) for name, view in self.views.items()})


@dataclass(frozen=True)
class Lookup(_Op):
    table: Tensor
    scale: float
    out: View


@dataclass(frozen=True)
class Linear(_Op):
    """The projections of x side by side, each plus scale * B @ A @ x. Both views are whole values.

    For jobs it has one projection, with a matrix for each expert.
    """

    x: View
    projections: tuple[Projection, ...]
    lora: LowRank | None
    out: View


@dataclass(frozen=True)
class LinearBackward(_Op):
    """Also adds to the gradients of A and B."""

    results = ("dx",)

    x: View | None  # with `lora`
    projections: tuple[Projection, ...]
    lora: LowRank | None
    dy: View
    dx: View | None


@dataclass(frozen=True)
class Norm(_Op):
    """scale * weight * x / sqrt(mean(x^2) + epsilon), in each group."""

    x: View
    weight: Tensor | None
    epsilon: float
    scale: float
    out: View


@dataclass(frozen=True)
class NormBackward(_Op):
    results = ("dx",)

    x: View
    weight: Tensor | None
    epsilon: float
    scale: float
    dy: View
    dx: View


@dataclass(frozen=True)
class Rotate(_Op):
    """RoPE of each group. Its backward op is itself, turning back."""

    x: View
    rope: Rope
    is_back: bool
    out: View


@dataclass(frozen=True)
class Sum(_Op):
    """scale * (x + y), where one that is missing counts as zero."""

    x: View | None
    y: View | None
    scale: Tensor | None  # one value
    out: View


class Curve(IntEnum):
    """An activation function. Kernels know these by number."""

    SILU = 0
    GELU = 1  # the tanh form
    SIGMOID = 2


@dataclass(frozen=True)
class Gate(_Op):
    """curve(x) * y, or curve(x) alone."""

    curve: Curve
    x: View
    y: View | None
    out: View


@dataclass(frozen=True)
class GateBackward(_Op):
    results = ("dx", "d_other")

    curve: Curve
    x: View
    y: View | None
    dy: View
    dx: View
    d_other: View | None  # the gradient of y


@dataclass(frozen=True)
class ScaleRows(_Op):
    """Multiplies each row of x by y's one value there."""

    x: View
    y: View
    out: View


@dataclass(frozen=True)
class RowDots(_Op):
    x: View
    y: View
    out: View


@dataclass(frozen=True)
class Gather(_Op):
    """Copies the tokens' rows to their jobs, or to the piece."""

    x: View
    out: View


@dataclass(frozen=True)
class Scatter(_Op):
    """The transpose of Gather. A token gets the sum of its jobs, best first. Those outside a piece do not change."""

    x: View
    out: View


@dataclass(frozen=True)
class Route(_Op):
    """Makes jobs of each token's `used` best experts, and gives them the softmax of their scores.

    The stage runs this op and the next on the host, which must know the jobs anyway. No backend has them.
    """

    x: View
    used: int
    out: View


@dataclass(frozen=True)
class RouteBackward(_Op):
    results = ("dx",)

    shares: View
    dy: View
    dx: View


@dataclass(frozen=True)
class Attention(_Op):
    """Causal attention within each sequence. A group is a head."""

    results = ("out", "log_totals")

    q: View
    k: View
    v: View
    scale: float
    window: int  # if set, a query sees only this many keys, its own included
    out: View
    log_totals: View  # [tokens, heads]: the log of each softmax's denominator


@dataclass(frozen=True)
class AttentionBackward(_Op):
    """Only dk and dv may add, which they do for a layer whose keys and values later ones share."""

    results = ("dq", "dk", "dv")

    forward: Attention
    dy: View
    dq: View
    dk: View
    dv: View

    @property
    def reads(self) -> list[Value]:
        return [*super().reads, *self.forward.reads, *self.forward.writes]

    def with_values(self, change: Callable[[Value], Value]) -> Self:
        return replace(super().with_values(change), forward=self.forward.with_values(change))


@dataclass(frozen=True)
class Convolve(_Op):
    """A causal convolution of each column along each sequence. Its backward op is itself, looking ahead."""

    x: View
    taps: Tensor  # (CONVOLUTION_TAPS, columns); the last is for the token itself
    is_back: bool
    out: View


@dataclass(frozen=True)
class DeltaRule(_Op):
    """The gated delta rule. With a head's matrix M (key x value), which is zero where a sequence starts:

    M *= exp(decay * softplus(a + bias));  error = v - k @ M;  M += outer(k, sigmoid(b) * error);  out = q @ M
    """

    results = ("out", "errors")

    q: View
    k: View
    v: View
    b: View  # this and the next three have a value for each head
    a: View
    decay: Tensor
    bias: Tensor
    out: View
    errors: View


@dataclass(frozen=True)
class DeltaRuleBackward(_Op):
    """None of its results adds."""

    results = ("dq", "dk", "dv", "db", "da")

    forward: DeltaRule
    dy: View
    dq: View
    dk: View
    dv: View
    db: View
    da: View

    @property
    def reads(self) -> list[Value]:
        return [*super().reads, *self.forward.reads, self.forward.errors.value]

    def with_values(self, change: Callable[[Value], Value]) -> Self:
        return replace(super().with_values(change), forward=self.forward.with_values(change))


@dataclass(frozen=True)
class CrossEntropy(_Op):
    """The loss of each row of the piece. It replaces the logits with their gradient."""

    logits: View
    cap: float  # if set, a logit counts as cap * tanh(logit / cap)
    out: View


DeviceOp = (
    Lookup | Linear | LinearBackward | Norm | NormBackward | Rotate | Sum | Gate | GateBackward | ScaleRows | RowDots
    | Gather | Scatter | Attention | AttentionBackward | Convolve | DeltaRule | DeltaRuleBackward | CrossEntropy
)  # fmt: skip
HostOp = Route | RouteBackward
TrainingOp = DeviceOp | HostOp
