"""gRPC channels and servers, with the options that every link needs."""

import grpc

from .addresses import Address, AddressError, check_free

MAX_HIDDEN_BYTES = 32 << 20  # prompts are cut into chunks whose hidden states stay within this
_MAX_MESSAGE_BYTES = 2 * MAX_HIDDEN_BYTES

_COMMON_OPTIONS = [
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # gRPC's own threads answer pings, so a long step is not mistaken for a dead peer.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
]
CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # a proxy set for the web must not swallow cluster traffic
    ("grpc.enable_retries", 0),  # or gRPC would keep copies of what it sends
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's back-off
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]


def open_channel(address: Address) -> grpc.Channel:
    return grpc.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS)


def open_async_channel(address: Address) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS)


def listen(server: grpc.Server | grpc.aio.Server, address: Address) -> Address:
    """Returns the address with its real port, if port 0 asked for any."""
    check_free(address)
    try:
        return Address(address.host, server.add_insecure_port(str(address)))
    except RuntimeError:
        raise AddressError(f"cannot listen on {address}: choose another address") from None


def status_of(error: grpc.RpcError) -> tuple[grpc.StatusCode, str]:
    return error.code(), error.details() or ""  # pyright: ignore[reportAttributeAccessIssue]
