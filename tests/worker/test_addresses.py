"""Which of a machine's addresses the others are told."""

import pytest
from layerline.proto.net.addresses import Address
from layerline.proto.net.interfaces import ranked


@pytest.mark.parametrize(
    ("interfaces", "routed", "expected"),
    [
        ({"lo": ["127.0.0.1", "10.255.255.254"], "eth0": ["172.20.1.5"]}, [], ["172.20.1.5"]),
        (
            {"docker0": ["172.17.0.1"], "eth0": ["fe80::1%eth0", "2001:db8::5", "192.0.0.2"]},
            ["2001:db8::5"],
            ["2001:db8::5", "172.17.0.1"],
        ),
        (  # a Mac, with a VPN that takes all traffic
            {"bridge100": ["192.168.64.1"], "utun4": ["100.64.0.2"], "en0": ["2001:db8::5", "192.168.1.5"]},
            ["100.64.0.2"],
            ["192.168.1.5", "2001:db8::5", "100.64.0.2", "192.168.64.1"],
        ),
        (
            {
                "Loopback Pseudo-Interface 1": ["127.0.0.1"],
                "vEthernet (WSL)": ["172.20.0.1"],
                "Ethernet 2": ["192.168.56.1"],  # VirtualBox's, by a name that does not say so
                "Bluetooth": ["169.254.3.4"],
                "Wi-Fi": ["192.168.1.5"],
            },
            ["192.168.1.5"],
            ["192.168.1.5", "192.168.56.1", "172.20.0.1"],
        ),
        (
            {"vEthernet (Default Switch)": ["172.20.0.1"], "vEthernet (External)": ["192.168.1.5"]},
            ["192.168.1.5"],
            ["192.168.1.5", "172.20.0.1"],
        ),
    ],
)
def test_the_lan_comes_first_and_what_no_other_machine_can_use_is_left_out(interfaces, routed, expected):
    assert ranked(interfaces, routed) == expected


def test_a_lasting_address_comes_before_a_privacy_address():
    passing, lasting = "2001:db8::7", "2001:db8::5"
    assert ranked({"eth0": [passing, lasting]}, [passing], [passing]) == [lasting, passing]


def test_ipv4_loopback_is_loopback_on_a_port_that_takes_both():
    assert [Address(host, 0).is_loopback for host in ("::ffff:127.0.0.1", "::ffff:192.0.2.1")] == [True, False]
