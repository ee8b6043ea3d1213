"""Which quantizations a repository offers, going by the names of its GGUF files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from .parts import common_stem

# Of these, the first on offer is the default: about 4 bits a weight, and then ever more.
PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|I2_S|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])")
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|[._-])imatrix\.gguf$", re.IGNORECASE)


def quants_on_offer(files: Iterable[str]) -> dict[str, list[str]]:
    """Label -> its files. Where a quant's name does not single a model out, the label is the model's whole name."""
    models: dict[str, list[str]] = defaultdict(list)
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file.rpartition("/")[2]):
            models[common_stem(file)].append(file)
    quants = {stem: (_QUANT.findall(stem.upper()) or [None])[-1] for stem in models}
    names = {stem: PurePosixPath(stem).name for stem in models}
    offers = {}
    for stem, parts in models.items():
        label = quants[stem]
        if label is None or list(quants.values()).count(label) > 1:
            label = names[stem] if list(names.values()).count(names[stem]) == 1 else stem
        whole = [part for part in parts if len(part) == len(stem + ".gguf")]  # some models come both whole and split
        offers[re.sub(r"[^\w.-]", "-", label, flags=re.ASCII)] = whole[:1] or parts
    return offers


def choose_quant(offers: Mapping[str, list[str]], wanted: str | None) -> str | None:
    """The label of the offer to take, in any case of letters, if there is one."""
    labels = {label.upper(): label for label in offers}
    if wanted is None and len(offers) == 1:
        return next(iter(offers))
    candidates = (wanted.upper(), f"UD-{wanted.upper()}") if wanted else PREFERRED_QUANTS
    return next((labels[name] for name in candidates if name in labels), None)
