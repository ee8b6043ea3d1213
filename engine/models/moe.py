"""The FFN of a mixture of experts, which several families share."""

from ..graph.ops import MAX_EXPERTS, MAX_USED_EXPERTS, Buffer, ExpertFfn, GatedMatmul, Matmul, Op, Projection, Route
from .family import Family

_WIDTH_STEP = 32  # so that every expert starts on a whole panel or tile of rows


def mixture_of_experts(family: Family, index: int) -> list[Op]:
    """Adds the result for `family.normed` to `family.hidden`."""
    prefix, width, x = f"blk.{index}.ffn", family.width, family.normed
    count, used = family.count("expert_count"), family.count("expert_used_count")
    family.require(used <= MAX_USED_EXPERTS and used <= count <= MAX_EXPERTS, f"it uses {used} of {count} experts")
    down = family.tensor(f"{prefix}_down_exps.weight", None, width, count)
    inner = down.shape[0]
    family.require(inner % _WIDTH_STEP == width % _WIDTH_STEP == 0, f"its experts are {inner} by {width}")
    if fused := family.optional(f"{prefix}_gate_up_exps.weight", width, 2 * inner, count):
        gate_and_up = (fused,)
    else:
        gate_and_up = tuple(
            family.tensor(f"{prefix}_{part}_exps.weight", width, inner, count) for part in ("gate", "up")
        )

    routers, shared = [family.projection(f"{prefix}_gate_inp", width, count)], None
    ops: list[Op] = []
    if f"{prefix}_gate_inp_shexp.weight" in family.header.tensors:
        routers.append(_shared_gate(family, f"{prefix}_gate_inp_shexp.weight"))
        shared = Buffer("shared", width)
        gated = Buffer("shared_gated", family.tensor(f"{prefix}_down_shexp.weight", None, width).shape[0])
        gate, up = (family.projection(f"{prefix}_{part}_shexp", width, gated.width) for part in ("gate", "up"))
        shared_down = family.projection(f"{prefix}_down_shexp", gated.width, width)
        ops = [GatedMatmul(x, gate, up, gated), Matmul(gated, (shared_down,), shared)]
    is_shared = shared is not None
    scores, routes = Buffer("expert_scores", count + is_shared), Buffer("routes", 2 * used + is_shared)
    scratch = Buffer("expert_gated", used * inner), Buffer("expert_results", used * width)
    return [
        Matmul(x, tuple(routers), scores),
        *ops,
        Route(scores, used, routes, gates_shared=is_shared),
        ExpertFfn(x, routes, gate_and_up, down, family.hidden, *scratch, shared),
    ]


def _shared_gate(family: Family, name: str) -> Projection:
    """Files have it as a vector, or as a matrix of one row."""
    is_vector = len(family.header.tensors[name].shape) == 1
    return Projection(family.tensor(name, family.width) if is_vector else family.tensor(name, family.width, 1))
