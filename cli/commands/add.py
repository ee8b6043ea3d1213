"""`layerline add`: has a running coordinator fetch and offer a model."""

import os
from typing import Annotated

from typer import Option

from ...proto.net.addresses import Address
from ..flags.client import AdminFlags
from ..flags.common import ModelArgument, with_flag_groups
from ..output import printable, progress_bars


@with_flag_groups
def add(
    model: ModelArgument,
    admin: AdminFlags,
    name: Annotated[str, Option(help="What requests call it. Default: the file's or repository's name.")] = "",
) -> None:
    """Have a running coordinator download a model and offer it, and print the model's name."""
    is_here = Address.parse(admin.coordinator).is_loopback and os.path.exists(model)
    with progress_bars() as progress:
        served = admin.connect().add_model(os.path.abspath(model) if is_here else model, name, progress)
    print(printable(served))
