"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ...engine.backends.names import BACKEND_NAMES
from ...engine.errors import LayerlineError

T = TypeVar("T")

ModelArgument = Annotated[
    str, Argument(help="A GGUF file, a model's folder, owner/repo[:QUANT], a Hub URL, or a name from `models`.")
]
PromptArgument = Annotated[str | None, Argument(help="Without it, read standard input, or chat on a terminal.")]
CoordinatorFlag = Annotated[str, Option(metavar="HOST:PORT", envvar="LAYERLINE_COORDINATOR")]
ServedModelFlag = Annotated[str, Option(help="Which model, if the coordinator serves several.")]
ConfigFlag = Annotated[Path | None, Option(envvar="LAYERLINE_CONFIG", help="The fleet YAML.")]
ContextFlag = Annotated[
    int | None, Option(min=2, envvar="LAYERLINE_CONTEXT", help="Tokens in one request. Default: the most that fit.")
]
ChatTemplateFlag = Annotated[
    Path | None, Option(envvar="LAYERLINE_CHAT_TEMPLATE", help="A Jinja file, in place of the model's own template.")
]
CacheDirFlag = Annotated[Path | None, Option(envvar="LAYERLINE_CACHE_DIR", help="Default: ~/.cache/layerline.")]
StateDirFlag = Annotated[
    Path | None, Option(envvar="LAYERLINE_STATE_DIR", help="For keys and tokens. Default: ~/.local/state/layerline.")
]
HistoryFlag = Annotated[bool, Option(envvar="LAYERLINE_HISTORY", help="Keep what is typed in a chat, for later ones.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object.")]


def backend_names() -> tuple[str, ...]:
    """For shell completion."""
    return BACKEND_NAMES


def env_flag(name: str, help: str, *spellings: str, **settings: Any) -> Any:
    return Option(*spellings, envvar=f"LAYERLINE_{name}", help=help, **settings)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes a flag for each of its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [*(one for name, one in own.items() if name not in groups), *chain(*(m.values() for m in members.values()))]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in members[name]})
        command(**arguments)

    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise LayerlineError(f"{flag}: {error}") from None


DrainTimeoutFlag = Annotated[
    float, env_flag("DRAIN_TIMEOUT", "The most seconds to go on after SIGTERM.", min=0, max=1e6)
]

WorkerArgument = Annotated[str, Argument(help="As `layerline status` shows it.")]
ServedModelArgument = Annotated[str, Argument(help="The model's name, as `layerline status` shows it.")]
