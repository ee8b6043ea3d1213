"""The FFNs that families share: a dense one, and a mixture of experts."""

from dataclasses import dataclass

from ..graph.ops import (
    MAX_EXPERT_GROUPS,
    MAX_EXPERTS,
    MAX_USED_EXPERTS,
    Activation,
    Buffer,
    ExpertFfn,
    Function,
    GatedMatmul,
    Gating,
    Matmul,
    Op,
    Pointwise,
    Projection,
    Route,
    Score,
)
from .family import Family

WIDTH_STEP = 32  # so that every expert starts on a whole panel or tile of rows
_SCORES = {1: Score.SOFTMAX, 2: Score.SIGMOID, 4: Score.ROOT_OF_SOFTPLUS}  # by expert_gating_func


def inner_ffn(family: Family, names: str, out: Buffer, activation: Activation, has_gate: bool = True) -> list[Op]:
    """An FFN of `family.normed`, up to its down projection. `names` has {} in place of "gate" or "up"."""
    up = family.projection(names.format("up"), family.width, out.width)
    if has_gate:
        gate = family.projection(names.format("gate"), family.width, out.width)
        return [GatedMatmul(family.normed, gate, up, out, activation)]
    assert activation == Activation.SQUARED_RELU
    return [Matmul(family.normed, (up,), out), Pointwise(Function.SQUARED_RELU, out, out)]


def read_gating(family: Family, usual: Gating) -> Gating:
    family.require_neutral({"expert_gating_func": (0, *_SCORES)})
    function, groups = family.value("expert_gating_func", int, 0), family.value("expert_group_count", int, 1) or 1
    return Gating(
        _SCORES.get(function, usual.score),
        family.value("expert_weights_norm", bool, usual.normalizes),
        family.positive_or("expert_weights_scale", 1.0),
        groups,
        family.count("expert_group_used_count") if groups > 1 else 1,
    )


@dataclass(frozen=True)
class Experts:
    family: Family
    gating: Gating
    activation: Activation
    has_gate: bool

    def block(self, index: int) -> list[Op]:
        """Adds the result for `family.normed` to `family.hidden`, with any shared expert's."""
        family, prefix = self.family, f"blk.{index}.ffn"
        x, hidden, router = family.normed, family.hidden, self.router(index)
        if shared_gate := family.find(f"{prefix}_gate_inp_shexp.weight"):  # a vector, or a matrix of one row
            gate = Projection(family.tensor(shared_gate.name, family.width, *[1] * (len(shared_gate.shape) > 1)))
            scores, shared = self._scores(1), Buffer("shared", family.width)
            routed = self.routed(index, scores, x, hidden, shared=shared)
            return [Matmul(x, (router, gate), scores), *self._shared(index, shared), *routed]
        scores = self._scores()
        ops: list[Op] = [Matmul(x, (router,), scores)]
        if narrowing := family.optional(f"{prefix}_latent_down.weight", family.width, None):
            latent, mixed = (Buffer(name, narrowing.shape[1]) for name in ("expert_latent", "expert_sum"))
            ops.append(Matmul(x, (family.projection(f"{prefix}_latent_down", x.width, latent.width),), latent))
            ops += self.routed(index, scores, latent, mixed)
            ops.append(Matmul(mixed, (family.projection(f"{prefix}_latent_up", latent.width, x.width),), hidden, True))
        else:
            ops += self.routed(index, scores, x, hidden)
        return [*ops, *(self._shared(index, hidden) if family.find(f"{prefix}_down_shexp.weight") else ())]

    def router(self, index: int) -> Projection:
        return self.family.projection(f"blk.{index}.ffn_gate_inp", self.family.width, self._scores().width)

    def routed(self, index: int, scores: Buffer, x: Buffer, out: Buffer, shared: Buffer | None = None) -> list[Op]:
        """The chosen experts' sum replaces `out`, unless that is the hidden state, to which it is added."""
        family, prefix, gating, is_shared = self.family, f"blk.{index}.ffn", self.gating, shared is not None
        count, used = scores.width - is_shared, family.layer_counts("expert_used_count")[index]
        family.require(
            0 < used <= min(count, MAX_USED_EXPERTS) and count <= MAX_EXPERTS, f"it uses {used} of {count} experts"
        )
        family.require(
            0 < gating.used_groups <= gating.groups <= min(MAX_EXPERT_GROUPS, max(1, count // 2))
            and count % gating.groups == 0
            and used <= count // gating.groups * gating.used_groups,
            f"it chooses {used} of {count} experts from {gating.used_groups} of {gating.groups} groups",
        )
        inner = family.tensor(f"{prefix}_down_exps.weight", None, x.width, count).shape[0]
        family.require(inner % WIDTH_STEP == x.width % WIDTH_STEP == 0, f"its experts are {inner} by {x.width}")
        parts = {"gate": inner, "up": inner} if self.has_gate else {"up": inner}
        parts = {"gate_up": 2 * inner} if self.has_gate and family.find(f"{prefix}_gate_up_exps.weight") else parts
        gate_and_up = tuple(
            family.projection(f"{prefix}_{part}_exps", x.width, rows, count) for part, rows in parts.items()
        )
        down = family.projection(f"{prefix}_down_exps", inner, x.width, count)
        routes, bias = Buffer("routes", 2 * used + is_shared), family.optional(f"blk.{index}.exp_probs_b.bias", count)
        scratch = Buffer("expert_gated", used * inner), Buffer("expert_results", used * x.width)
        table = family.optional(f"{prefix}_gate_tid2eid.weight", used, family.vocabulary)
        family.require(
            not table or (gating.groups == 1 and not bias), "it routes by a table, with a bias or groups too"
        )
        return [
            Route(scores, used, routes, is_shared, gating, bias, table),
            ExpertFfn(x, routes, gate_and_up, down, out, *scratch, shared, self.activation, out == family.hidden),
        ]

    def _scores(self, more: int = 0) -> Buffer:
        return Buffer("expert_scores", self.family.count("expert_count") + more)

    def _shared(self, index: int, out: Buffer) -> list[Op]:
        family, names = self.family, f"blk.{index}.ffn_{{}}_shexp"
        inner = Buffer("shared_gated", family.tensor(names.format("down") + ".weight", None, family.width).shape[0])
        down = family.projection(names.format("down"), inner.width, family.width)
        ops = inner_ffn(family, names, inner, self.activation, self.has_gate)
        return [*ops, Matmul(inner, (down,), out, accumulate=out == family.hidden)]
