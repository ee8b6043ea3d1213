"""The flags that say where a coordinator is, and what to show it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ...proto.net.addresses import DEFAULT_COORDINATOR, Address
from .common import CoordinatorFlag, StateDirFlag

if TYPE_CHECKING:
    from ...client import Admin, Client

ApiKeyFlag = Annotated[str | None, Option(envvar="LAYERLINE_API_KEY", help="Needed beyond loopback.")]
CaFlag = Annotated[
    str | None,
    Option(envvar="LAYERLINE_CA", metavar="PIN|FILE", help="Whom to trust, if the key is not one that Layerline made."),
]
AdminKeyFlag = Annotated[str | None, Option(envvar="LAYERLINE_ADMIN_KEY", help="Default: the one in the state folder.")]
InsecureFlag = Annotated[
    bool, Option("--insecure", envvar="LAYERLINE_INSECURE", help="Do without TLS, even beyond loopback.")
]


@dataclass(frozen=True)
class ClientFlags:
    coordinator: CoordinatorFlag = DEFAULT_COORDINATOR
    api_key: ApiKeyFlag = None
    ca: CaFlag = None
    insecure: InsecureFlag = False

    def connect(self) -> "Client":
        from ...client import Client

        return Client(self.coordinator, api_key=self.api_key or self._own_key(), ca=self.ca, insecure=self.insecure)

    def _own_key(self) -> str | None:
        """Over loopback, the key that this user's coordinator has made."""
        from ...proto.auth.private_files import DEFAULT_KEY, own_secrets
        from ...proto.auth.trust import offered_chain, pin_of

        address, key = Address.parse(self.coordinator), own_secrets().get(DEFAULT_KEY)
        with suppress(OSError):
            if key and address.is_loopback and key.pin in map(pin_of, offered_chain(address)):
                return str(key)
        return None


@dataclass(frozen=True)
class AdminFlags:
    coordinator: CoordinatorFlag = DEFAULT_COORDINATOR
    admin_key: AdminKeyFlag = None
    state_dir: StateDirFlag = None
    insecure: InsecureFlag = False

    def own_key(self) -> str | None:
        from ...proto.auth.private_files import ADMIN_KEY, own_secrets

        key = own_secrets(self.state_dir).get(ADMIN_KEY)
        return str(key) if key else None

    def connect(self) -> "Admin":
        from ...client import Admin

        key = self.admin_key or (None if self.insecure else self.own_key())  # never in the clear without being named
        return Admin(self.coordinator, admin_key=key, insecure=self.insecure)
