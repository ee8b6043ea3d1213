"""Where the fleet file lists a model that the catalog has too, the fleet file wins."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...engine.files.hub.names import is_repo_name, repo_part
from .catalog import Offer
from .schema import ModelPolicy, Policy


class Remainder(NamedTuple):
    offers: list[Offer]
    renamed: dict[str, str]  # the listed name, by each name of an offer that is the same model


def beside(policy: Policy, files: Mapping[str, str], offers: Sequence[Offer]) -> Remainder:
    """`files` has the real paths of the listed models that could be opened, by name.

    What shares a listed model's file or repository keeps to its `workers`, even while that cannot be opened.
    """
    paths = {entry.served_name: _paths_of(entry, files, offers) for entry in policy.models}
    remainder = Remainder([], {})
    for offer in (offer for offer in offers if offer.entry.served_name not in policy.served_names):
        sharers = [entry for entry in policy.models if _path(offer) in paths[entry.served_name]]
        same = (entry for entry in sharers if _names(entry, offer) or not offer.entry.defaults.system)
        if not offer.model.own_adapter and (listed := next(same, None)):
            remainder.renamed.update(dict.fromkeys((offer.entry.served_name, *offer.entry.aliases), listed.served_name))
        elif kin := sharers or [entry for entry in policy.models if _is_of_repo(entry, offer)]:
            remainder.offers.append(offer._replace(entry=offer.entry.model_copy(update={"workers": kin[0].workers})))
        else:
            remainder.offers.append(offer)
    return remainder


def _paths_of(entry: ModelPolicy, files: Mapping[str, str], offers: Sequence[Offer]) -> set[str]:
    named = (_path(offer) for offer in offers if _names(entry, offer))
    return {files.get(entry.served_name, ""), os.path.realpath(entry.source), *named}


def _names(entry: ModelPolicy, offer: Offer) -> bool:
    return entry.source.lower() in (name.lower() for name in (offer.entry.served_name, *offer.entry.aliases))


def _is_of_repo(entry: ModelPolicy, offer: Offer) -> bool:
    return is_repo_name(entry.source) and repo_part(entry.source).lower() == repo_part(offer.entry.served_name).lower()


def _path(offer: Offer) -> str:
    return os.path.realpath(offer.model.file.path)
