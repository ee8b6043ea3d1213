"""Which quantizations a repository offers, going by the names of its GGUF files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from .names import DRAFT, QUANT, may_be_model
from .parts import common_stem

# Of these, the first on offer is the default: about 4 bits a weight, and then ever more.
PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16")
_DOUBTFUL = re.compile(rf"[._-]{DRAFT}-|(?i:^{DRAFT}/|imatrix[^/]*$)")  # of a file's path


def quants_on_offer(files: Iterable[str]) -> dict[str, list[str]]:
    """Label -> its files. Where a quant's name does not single a model out, the label is the model's whole name."""
    models: dict[str, list[str]] = defaultdict(list)
    candidates = sorted(file for file in files if may_be_model(file.rpartition("/")[2]))
    # Some publishers put such a word in the name of every model, to say how it was made.
    for file in [file for file in candidates if not _DOUBTFUL.search(file)] or candidates:
        models[common_stem(file)].append(file)
    quants = {stem: (QUANT.findall(stem.upper()) or [None])[-1] for stem in models}
    names = {stem: PurePosixPath(stem).name for stem in models}
    offers = {}
    for stem, parts in models.items():
        label = quants[stem]
        if label is None or list(quants.values()).count(label) > 1:
            label = names[stem] if list(names.values()).count(names[stem]) == 1 else stem
        whole = [part for part in parts if len(part) == len(stem + ".gguf")]  # some models come both whole and split
        offers[as_label(label)] = whole[:1] or parts
    return offers


def as_label(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)


def choose_quant(offers: Mapping[str, list[str]], wanted: str | None) -> str | None:
    """The label of the offer to take, in any case of letters, if there is one. A file's name will do too."""
    labels = {label.upper(): label for label in offers}
    if wanted is None and len(offers) == 1:
        return next(iter(offers))
    candidates = (
        prefix + quant for quant in ([wanted.upper()] if wanted else PREFERRED_QUANTS) for prefix in ("", "UD-")
    )
    if (label := next((labels[name] for name in candidates if name in labels), None)) or wanted is None:
        return label
    named = [label for label, files in offers.items() if any(wanted.upper() in _names_of(file) for file in files)]
    return named[0] if len(named) == 1 else None


def _names_of(file: str) -> set[str]:
    """With its folder and without, and the folder's own."""
    stem = common_stem(file).upper()
    return {as_label(name) for name in (stem, *stem.rsplit("/", 1))}
