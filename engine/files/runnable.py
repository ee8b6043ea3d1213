"""Tells from a header alone whether a model can run, so that nobody downloads weights in vain."""

from ..graph.tensors import Header
from ..models import load_family
from ..text.rules import text_rules
from ..text.vocabulary import Vocabulary
from .projectors import refuse_projector


class PlannedHeader(Header):
    """Of a file that is still to be written. It lacks the keys of the tokenizer, which is known to work."""

    @classmethod
    def of(cls, header: Header) -> "PlannedHeader":
        return cls(header.metadata, header.tensors)


def check_tokenizer(header: Header) -> None:
    if not isinstance(header, PlannedHeader):
        text_rules(header, Vocabulary(header))


def check_runnable(header: Header) -> None:
    """A weight type that cannot run has been refused already, when the header was parsed."""
    refuse_projector(header)
    load_family(header)
    check_tokenizer(header)
