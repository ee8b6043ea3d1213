"""Rewrites a family's ops as the forward ops of training, and gives the chosen weights LoRA matrices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

from ..errors import ModelError
from ..graph import ops
from ..graph import training_ops as t
from ..graph.tensors import Tensor
from ..graph.training_ops import Curve, LowRank, Rows, TrainingOp, Value, View
from ..models import Family

TRAINABLE = "llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "gemma4", "qwen35", "qwen35moe"

_ATTENTION = {"attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"}
_DELTA_NET = {"attn_qkv", "attn_gate", "attn_qkv_gate", "ssm_beta", "ssm_alpha", "ssm_beta_alpha", "ssm_out"}
_FFN = {"ffn_gate", "ffn_up", "ffn_down"}
_TARGETS = {"qkvo": _ATTENTION | _DELTA_NET, "ffn": _FFN, "all": _ATTENTION | _DELTA_NET | _FFN}


@dataclass(frozen=True)
class LoraShape:
    rank: int
    alpha: float
    targets: str


def check_trainable(family: Family, targets: str) -> None:
    if family.architecture not in TRAINABLE or family.pooled:
        kind = f"{family.architecture} models{' that pool' * bool(family.pooled)}"
        raise ModelError(f"{kind} cannot be trained: use a text model of {', '.join(TRAINABLE)}")
    if targets == "ffn" and _has_experts(family):
        raise ModelError("this model's FFNs are experts, which stay frozen: use --targets qkvo")


def _has_experts(family: Family) -> bool:
    return family.value("expert_count", int, 0) > 0


class Tracer:
    """Follows the ops of inference, which update buffers in place. For each buffer it notes which values it holds."""

    def __init__(self, family: Family, shape: LoraShape) -> None:
        self.loras: list[LowRank] = []
        self.used_experts = 0
        self._family, self._shape, self._numbers = family, shape, count()
        self._roles = _TARGETS[shape.targets] - (_FFN if _has_experts(family) else set())
        self._held: dict[ops.Buffer, dict[int, View]] = {}  # by first column
        self._keys_and_values: dict[ops.KvCache, tuple[View, View]] = {}
        self._routes: tuple[View, View | None] | None = None  # the jobs' shares, and a shared expert's gate
        self._ops: list[TrainingOp] = []

    def new(self, width: int, rows: Rows = Rows.TOKENS) -> View:
        return View.of(Value(next(self._numbers), width, rows))

    def take_input(self) -> tuple[View, ...]:
        """The hidden state, and any embeddings that travel behind it."""
        width, carried = self._family.width, self._family.carried
        self._hold(carried, [self.new(size) for size in (width, carried.width - width) if size])
        return self.carried

    @property
    def carried(self) -> tuple[View, ...]:
        return tuple(view for _, view in sorted(self._held[self._family.carried].items()))

    def trace(self, part: Iterable[ops.Op]) -> list[TrainingOp]:
        self._ops = []
        for op in part:
            self._trace(op)
        return self._ops

    def trace_loss(self, head: Sequence[ops.Op]) -> list[TrainingOp]:
        """It ends with the CrossEntropy."""
        traced = self.trace(op for op in head if not isinstance(op, ops.SoftCap))
        return [
            *traced,
            t.CrossEntropy(self._read(self._family.result), self._family.logit_cap, self.new(1, Rows.PIECE)),
        ]

    def _trace(self, op: ops.Op) -> None:
        read = self._read
        match op:
            case ops.Embed():
                self._ops.append(t.Lookup(op.table, op.scale, result := self.new(op.out.width)))
            case ops.Norm():
                result = self._norm(read(op.x), op.weight, op.epsilon)
                result = self._sum(read(op.out), result, op.scale) if op.accumulate else result
            case ops.NormGroups(start=0, bias=None, weight_step=0):
                result = self._norm(read(op.out).grouped(op.size), op.weight, op.epsilon)
            case ops.Pointwise(ops.Function.COPY, only_images=False):
                if op.out.width > op.x.width:
                    self._held.setdefault(op.out, {})[op.start] = read(op.x)
                    return
                result = read(op.x, op.start, op.width)
            case ops.Pointwise(ops.Function.ADD, only_images=False):
                result = self._sum(read(op.out), read(op.x))
            case ops.Pointwise(ops.Function.GELU_GATE):
                result = self._gate(Curve.GELU, read(op.out), read(op.x, op.start, op.width))
            case ops.Matmul(accumulate=False):
                return self._hold(op.out, self._linear(read(op.x), op.projections))
            case ops.Matmul():
                result = self._sum(read(op.out), self._linear(read(op.x), op.projections)[0])
            case ops.GatedMatmul():
                result = self._gate(Curve(op.activation), *self._linear(read(op.x), (op.gate, op.up)))
            case ops.Route(bias=None, table=None) if op.gating == ops.Gating():
                self._ops.append(t.Route(read(op.scores, 0, op.count), op.used, shares := self.new(1, Rows.JOBS)))
                self._routes = shares, read(op.scores, op.count, 1) if op.gates_shared else None
                self.used_experts = max(self.used_experts, op.used)
                return
            case ops.ExpertFfn() if not any(part.bias for part in (*op.gate_and_up, op.down)):
                result = self._experts(op)
            case ops.DropGates():
                start = 2 * op.heads * op.head_size
                sizes = [(op.x.width - start) // 2] * 2
                rest = (read(op.x, start + at * size, size) for at, size in enumerate(sizes))
                return self._hold(op.out, [self._every_other_head(op.x, 0, op.heads, op.head_size), *rest])
            case ops.GateHeads():
                gates = self._every_other_head(op.x, 1, op.out.width // op.head_size, op.head_size)
                result = self._gate(Curve.SIGMOID, gates, read(op.out).grouped(op.head_size))
            case ops.RopeAndCache() if not op.rope.temperature:
                return self._rope(op)
            case ops.Attention(sink_logits=None, ahead=0):
                q, result = read(op.qkv).grouped(op.cache.head_size), self.new(op.out.width)
                outputs = result.grouped(q.size), self.new(op.heads)
                self._ops.append(t.Attention(q, *self._keys_and_values[op.cache], op.scale, op.window, *outputs))
            case ops.DeltaNet():
                result = self._delta_net(op)
            case ops.SelectOutputs():
                self._ops.append(t.Gather(read(op.x), result := self.new(op.x.width, Rows.PIECE)))
            case _:
                raise ModelError(
                    f"this {self._family.architecture} model has a kind of {type(op).__name__} "
                    "that cannot be trained: use another model"
                )
        self._hold(op.out, [result.grouped(result.width)])

    def _hold(self, buffer: ops.Buffer, views: Sequence[View]) -> None:
        self._held[buffer] = dict(zip(accumulate((view.width for view in views), initial=0), views, strict=False))

    def _read(self, buffer: ops.Buffer, start: int = 0, width: int = 0) -> View:
        """Columns that lie within one of the buffer's views. With no `width`, up to that view's end."""
        first = max(column for column in self._held[buffer] if column <= start)
        view = self._held[buffer][first]
        return view.columns(start - first, width or view.width + first - start)

    def _like(self, x: View) -> View:
        return self.new(x.width, x.value.rows).grouped(x.size)

    def _sum(self, x: View, y: View, scale: Tensor | None = None) -> View:
        self._ops.append(t.Sum(x, y, scale, out := self._like(x)))
        return out

    def _norm(self, x: View, weight: Tensor | None, epsilon: float, scale: float = 1.0) -> View:
        self._ops.append(t.Norm(x, weight, epsilon, scale, out := self._like(x)))
        return out

    def _gate(self, curve: Curve, x: View, y: View | None = None) -> View:
        self._ops.append(t.Gate(curve, x, y, out := self._like(x)))
        return out

    def _linear(self, x: View, projections: Sequence[ops.Projection]) -> list[View]:
        """Gemma 4 has one weight for both keys and values, which is applied once."""
        distinct, lora = tuple(dict.fromkeys(projections)), None
        names = tuple(part.weight.name for part in distinct)
        sizes = tuple(map(t.outputs_of, distinct))
        if all(name.split(".")[-2] in self._roles for name in names):
            rank, offset = self._shape.rank, self.loras[-1].end if self.loras else 0
            self.loras.append(lora := LowRank(names, x.width, sizes, rank, self._shape.alpha / rank, offset))
        self._ops.append(t.Linear(x, distinct, lora, out := self.new(sum(sizes), x.value.rows)))
        views = dict(zip(distinct, _split(out, sizes), strict=True))
        return [views[part] for part in projections]

    def _experts(self, op: ops.ExpertFfn) -> View:
        assert self._routes
        (shares, shared_gate), x = self._routes, self._read(op.x)
        self._ops.append(t.Gather(x, dealt := self.new(x.width, Rows.JOBS)))
        both = [view for part in op.gate_and_up for view in self._linear(dealt, [part])]
        inner = self._gate(Curve(op.activation), *(both if len(both) == 2 else _split(both[0], [op.inner] * 2)))
        self._ops.append(t.ScaleRows(inner, shares, weighted := self._like(inner)))
        (results,) = self._linear(weighted, [op.down])
        self._ops.append(t.Scatter(results, out := self._like(x)))
        if op.shared and shared_gate:
            share = self._gate(Curve.SIGMOID, shared_gate)
            self._ops.append(t.ScaleRows(self._read(op.shared), share, shared := self._like(x)))
            out = self._sum(out, shared)
        return self._sum(self._read(op.out), out) if op.accumulate else out

    def _every_other_head(self, buffer: ops.Buffer, first: int, heads: int, size: int) -> View:
        pairs = self._read(buffer, 0, 2 * heads * size)
        return View(pairs.value, pairs.start + first * size, size, heads, 2 * size)

    def _rope(self, op: ops.RopeAndCache) -> None:
        size, width = op.cache.head_size, op.heads * op.cache.head_size
        shared = op.cache.kv_heads * size

        def turned(x: View, weight: Tensor | None) -> View:
            x = self._norm(x.grouped(size), weight, op.epsilon) if weight else x.grouped(size)
            self._ops.append(t.Rotate(x, op.rope, False, out := self._like(x)))
            return out

        queries = turned(self._read(op.qkv, 0, width), op.query_norm)
        if op.stores:
            keys, values = (self._read(op.qkv, start, shared).grouped(size) for start in (width, width + shared))
            values = self._norm(values, None, op.epsilon) if op.norms_values else values
            self._keys_and_values[op.cache] = turned(keys, op.key_norm), values
        self._hold(op.qkv, [queries])

    def _delta_net(self, op: ops.DeltaNet) -> View:
        state, size = op.state, op.state.key_size
        widths = state.channels, op.out.width, state.value_heads, state.value_heads
        mixed, z, b, a = (self._read(op.x, sum(widths[:at]), width) for at, width in enumerate(widths))
        assert isinstance(op.taps, Tensor) and op.decay and op.bias
        self._ops.append(t.Convolve(mixed, op.taps, False, convolved := self._like(mixed)))
        q, k, v = _split(self._gate(Curve.SILU, convolved), [state.key_heads * size] * 2 + [op.out.width])

        def for_each_value_head(x: View, scale: float) -> View:
            """At length `scale`. An RMS norm gives length sqrt(size)."""
            unit, out = self._norm(x.grouped(size), None, op.epsilon / size, scale * size**-0.5), self.new(v.width)
            copies = _split(out, [x.width] * (v.width // x.width))
            self._ops += [t.Sum(unit.grouped(x.width), None, None, copy) for copy in copies]
            return out.grouped(size)

        q, k, v = for_each_value_head(q, size**-0.5), for_each_value_head(k, 1.0), v.grouped(size)
        self._ops.append(t.DeltaRule(q, k, v, b, a, op.decay, op.bias, out := self._like(v), self._like(v)))
        return self._gate(Curve.SILU, z, self._norm(out, op.norm, op.epsilon).grouped(z.width))


def _split(view: View, widths: Sequence[int]) -> Iterator[View]:
    return (view.columns(sum(widths[:at]), width) for at, width in enumerate(widths))
