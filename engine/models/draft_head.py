"""Draft heads (multi-token prediction): a model's own guess at the token after next, from its last hidden state.

A head is two more segments of the last stage's program, so it shares that stage's output matrix, buffers and pages.
Its row for position p joins the model's state there with the embedding of token p + 1.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import ModelError
from ..features import AUTO
from ..graph.ops import (
    Buffer,
    Embed,
    Function,
    Matmul,
    NormGroups,
    Op,
    Pointwise,
    Projection,
    RopeAndCache,
    RopeAndCacheLatent,
    SelectOutputs,
)
from ..graph.program import Program
from ..graph.sparse_ops import StoreRows
from ..graph.tensors import Header, Tensor
from .family import BESIDE, Family
from .gemma4_assistant import ASSISTANT, Gemma4Assistant

_SHARED = "token_embd.", "output."  # a head's file repeats the model's
# These count the draft blocks, or may leave them out.
_TRUNK_KEYS = "nextn_predict_layers", "attention.shared_kv_layers", "attention.indexer.types", "recurrent_layers"


@dataclass(frozen=True)
class DraftHead:
    store: Program  # after a step, for all its rows: fills the head's cache, and gives the states of the output rows
    draft: Program  # for one row of each sequence: gives logits, and leaves the next state in its input
    first_layer: int  # the last stage must hold this one
    has_cache: bool  # if not, it reads the model's, and all its drafts are at one position

    def after(self, stage: Program) -> Program:
        return Program.joined([stage, self.store, self.draft])


def is_beside(tensor: Tensor) -> bool:
    """Whether it comes from a head's own file."""
    return tensor.name.startswith(BESIDE)


def with_draft_head(model: Header, head: Header) -> Header:
    """One header for both files."""
    architecture = head.value("general.architecture", str)
    own = (one for one in head.tensors.values() if architecture == ASSISTANT or not one.name.startswith(_SHARED))
    tensors = {BESIDE + one.name: replace(one, name=BESIDE + one.name) for one in own}
    keys = {BESIDE + key: value for key, value in head.metadata.items() if key.startswith(f"{architecture}.")}
    return Header(
        {**model.metadata, **keys, f"{BESIDE}general.architecture": architecture}, {**model.tensors, **tensors}
    )


def load_draft_head(family: Family) -> DraftHead | None:
    """None if the model has none. Raises if it has one that cannot be used."""
    header = _heads_header(family.header)
    if not (header.tensors.keys() & {f"blk.{family.layers}.nextn.eh_proj.weight", "nextn.pre_projection.weight"}):
        return None
    if family.sinks or family.pooled:
        raise ModelError("a draft head needs full attention and a model that writes text")
    architecture = header.value("general.architecture", str)
    if architecture == ASSISTANT:
        return _assistant(family, Gemma4Assistant(header, family))
    if architecture != family.architecture or not family.has_draft_block:
        raise ModelError(f"a draft head of {architecture[:40]} cannot be run with {family.architecture}")
    return _draft_block(family, type(family)(header, family.features))


def usable_draft_head(family: Family) -> DraftHead | None:
    """The one that its features ask for, unless it cannot be used."""
    if family.features.draft != AUTO and not any(map(is_beside, family.header.tensors.values())):
        return None
    with suppress(ModelError):
        return load_draft_head(family)
    return None


def _heads_header(header: Header) -> Header:
    """Describes a model whose layers include the head's. Its tensors go by their names in their own file too."""
    keys = {key.removeprefix(BESIDE): value for key, value in header.metadata.items() if key.startswith(BESIDE)}
    tensors = {name.removeprefix(BESIDE): tensor for name, tensor in header.tensors.items() if is_beside(tensor)}
    is_apart = keys.get("general.architecture") == ASSISTANT
    trunk = {name: tensor for name, tensor in header.tensors.items() if not is_apart or is_beside(tensor)}
    keys = {key: value for key, value in {**header.metadata, **keys}.items() if not key.endswith(_TRUNK_KEYS)}
    return Header(keys, {**trunk, **tensors})


def _draft_block(model: Family, own: Family) -> DraftHead:
    """The block that follows the model's layers, as in Qwen3.5, GLM and DeepSeek."""
    prefix, width, hidden = f"blk.{model.layers}.nextn.", model.width, model.hidden
    own.require(own.layers > model.layers and own.width == width and width % 4 == 0, "its draft block does not suit it")
    mixer = own.draft_mixer(prefix)
    state = Buffer("draft_state", model.carried.width if mixer else width)
    streams, normed, part = state.width // width, Buffer("draft_normed", state.width), Buffer("draft_part", width)
    joined = Buffer("draft_joined", 2 * width)
    found = own.find(prefix + "hnorm.weight")  # for each stream or for all, as a vector or as a matrix
    state_norm = own.tensor(prefix + "hnorm.weight", *(found.shape if found else ()))
    own.require(
        state_norm.rows * state_norm.columns in (width, state.width), "its draft block's norm has another width"
    )
    ops: list[Op] = [
        Embed(own.optional(prefix + "embed_tokens.weight", width, model.vocabulary) or model.embedding, part),
        NormGroups(part, own.tensor(prefix + "enorm.weight", width), own.epsilon, width),
        Pointwise(Function.COPY, part, joined, is_first=True),
        Pointwise(Function.COPY, state, normed),
        NormGroups(normed, state_norm, own.epsilon, width, streams),
    ]
    for start in range(0, state.width, width):
        ops += [
            Pointwise(Function.COPY, normed, part, start),
            Pointwise(Function.COPY, part, joined, width),
            Matmul(joined, (own.projection(prefix + "eh_proj", joined.width, width),), hidden),
            *([Pointwise(Function.COPY, hidden, model.carried, start, start == 0)] if mixer else []),
        ]
    ops += own.layer(model.layers)
    stores = [at for at, op in enumerate(ops, 1) if isinstance(op, RopeAndCache | RopeAndCacheLatent | StoreRows)]
    own.require(bool(stores), "its draft block has no attention")
    norm = prefix + "shared_head_norm" if own.find(prefix + "shared_head_norm.weight") else "output_norm"
    if mixer:
        tap = Pointwise(Function.COPY, model.carried, state)
        ending, last = [tap, *mixer], part if own.has_output_norm else hidden
        ending += [own.norm(norm, hidden, part)] if own.has_output_norm else []
    else:
        tap, ending, last = model.norm("output_norm", hidden, state), [own.norm(norm, hidden, state)], state
    output = model.output_projection()
    if own.find(prefix + "shared_head_head.weight"):
        output = own.projection(prefix + "shared_head_head", width, model.vocabulary)
    draft = _drafting(model, [*ops, *ending], state, last, output)
    return DraftHead(_storing(tap, state, ops[: stores[-1]]), draft, model.layers - 1, has_cache=True)


def _assistant(model: Family, own: Gemma4Assistant) -> DraftHead:
    state, part = Buffer("draft_state", model.width), Buffer("draft_part", model.width)
    joined, normed = Buffer("draft_joined", 2 * model.width), Buffer("draft_normed", own.width)
    ops: list[Op] = [
        Embed(model.embedding, part, model.embedding_scale),
        Pointwise(Function.COPY, part, joined, is_first=True),
        Pointwise(Function.COPY, state, joined, model.width),
        Matmul(joined, (own.projection("nextn.pre_projection", joined.width, own.width),), own.hidden),
        *(op for index in range(own.layers) for op in own.layer(index)),
        own.norm("output_norm", own.hidden, normed),
        Matmul(normed, (own.projection("nextn.post_projection", own.width, model.width),), state),
    ]
    draft = _drafting(model, ops, state, normed, own.output_projection())
    store = _storing(model.norm("output_norm", model.hidden, state), state, [])
    return DraftHead(store, draft, min(cache.layer for cache in draft.caches), has_cache=False)


def _storing(tap: Op, state: Buffer, ops: list[Op]) -> Program:
    """`tap` writes the state, from what the model's own segment has left."""
    outputs = Buffer("draft_states", state.width, per_output=True)
    return Program((tap, SelectOutputs(state, outputs), *ops), None, outputs, has_own_batch=True)


def _drafting(model: Family, ops: list[Op], state: Buffer, last: Buffer, output: Projection) -> Program:
    selected = Buffer("draft_selected", last.width, per_output=True)
    ending = SelectOutputs(last, selected), Matmul(selected, (output,), model.result)
    return Program((*ops, *ending), state, model.result, has_own_batch=True)
