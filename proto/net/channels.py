"""gRPC channels and servers, with the options that every link needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import grpc

from .. import GRPC_ASKS_THE_SYSTEM
from .addresses import Address, AddressError, check_free, resolved

MAX_HIDDEN_BYTES = 32 << 20  # prompts are cut into chunks whose hidden states stay within this
MICRO_BATCH_IDS = 1 << 10  # a micro-batch of training takes so many step ids, for pieces of that size
DEFAULT_SILENCE_SECONDS = 5.0  # between a coordinator and its workers
PATIENT_SILENCE_SECONDS = 20.0  # for clients, and transfers of weights
BEATS_PER_SILENCE = 5

MAX_MESSAGE_BYTES = 2 * MAX_HIDDEN_BYTES

ACCEPTED = "layerline-accepted", "1"  # in the initial metadata of a request that has been admitted

Options = list[tuple[str, int | str]]


@dataclass(frozen=True)
class Tls:
    """How to check a server, and what to show it. All in PEM."""

    authority: bytes | None = None  # None: the usual public ones
    name: str | None = None  # in the server's certificate. None: the host in its address
    key: bytes | None = field(default=None, repr=False)
    certificate: bytes | None = None

    def expecting(self, name: str) -> "Tls":
        return replace(self, name=name)

    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)


def open_channel(address: Address, tls: Tls | None = None, silence: float = PATIENT_SILENCE_SECONDS) -> grpc.Channel:
    target, options = _target(address), _channel_options(address, tls, silence)
    return grpc.secure_channel(target, tls.credentials(), options) if tls else grpc.insecure_channel(target, options)


def open_async_channel(address: Address, tls: Tls | None = None) -> grpc.aio.Channel:
    target, options = _target(address), _channel_options(address, tls, PATIENT_SILENCE_SECONDS)
    if tls:
        return grpc.aio.secure_channel(target, tls.credentials(), options)
    return grpc.aio.insecure_channel(target, options)


def server_options(silence: float = PATIENT_SILENCE_SECONDS) -> Options:
    return [
        *_common_options(silence),
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        ("grpc.http2.min_ping_interval_without_data_ms", 10),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def renewing_credentials(
    current: Callable[[], Sequence[tuple[bytes, bytes]]], client_authority: bytes | None = None
) -> grpc.ServerCredentials:
    """`current` gives (key, chain) pairs at each handshake. With an authority, clients need its certificates."""
    shown = current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(list(shown), client_authority)

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal shown
        earlier, shown = shown, current()
        return None if shown == earlier else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed, client_authority is not None)  # pyright: ignore[reportArgumentType]


def listen(
    server: grpc.Server | grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None = None
) -> Address:
    """Returns the address with its real port, if port 0 asked for any."""
    check_free(address)
    try:
        if credentials:
            return Address(address.host, server.add_secure_port(str(address), credentials))
        return Address(address.host, server.add_insecure_port(str(address)))
    except RuntimeError:
        raise AddressError(f"cannot listen on {address}: choose another address") from None


def status_of(error: grpc.RpcError) -> tuple[grpc.StatusCode, str]:
    return error.code(), error.details() or ""  # pyright: ignore[reportAttributeAccessIssue]


def is_unreachable(error: grpc.RpcError) -> bool:
    codes = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED
    return status_of(error)[0] in codes


def _target(address: Address) -> str:
    """A name is better left to gRPC, which looks it up again whenever it reconnects."""
    if GRPC_ASKS_THE_SYSTEM or not (found := resolved(address)):
        return f"dns:///{address}"
    if ipv4 := [str(one) for one in found if ":" not in one.host]:
        return f"ipv4:{','.join(ipv4)}"
    return f"ipv6:{','.join(map(str, found))}"


def _channel_options(address: Address, tls: Tls | None, silence: float) -> Options:
    return [
        *_common_options(silence),
        ("grpc.enable_http_proxy", 0),  # a proxy set for the web must not swallow cluster traffic
        ("grpc.enable_retries", 0),  # or gRPC would keep copies of what it sends
        ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's back-off
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.ssl_target_name_override", tls.name or address.host)
        if tls
        else ("grpc.default_authority", str(address)),
    ]


def _common_options(silence: float) -> Options:
    """A connection ends within `silence` of its peer's last word. gRPC's threads answer pings, even during a step."""
    interval, timeout = int(1000 * silence / BEATS_PER_SILENCE), int(700 * silence)
    return [
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),
        ("grpc.http2.max_pings_without_data", 0),
    ]
