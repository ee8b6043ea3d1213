"""What publishers' names for GGUF files say about them."""

import re

QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|I2_S|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])")
DRAFT = "(?:mtp|dflash|eagle3|dspark)"  # heads for speculative decoding, which are published beside their model
_NOT_A_MODEL = re.compile(rf"mmproj|^{DRAFT}-|^imatrix|imatrix\.gguf$", re.IGNORECASE)


def may_be_model(name: str) -> bool:
    return name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name)


def may_be_projector(name: str) -> bool:
    return name.lower().endswith(".gguf") and "mmproj" in name.lower()


def without_quants(name: str) -> str:
    """In capitals."""
    return QUANT.sub("", name.upper())
