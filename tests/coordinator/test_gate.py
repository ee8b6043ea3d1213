import pytest
from layerline.coordinator.security.access import Access, SecuritySettings
from layerline.coordinator.security.gate import Gate
from layerline.engine.errors import AccessError
from layerline.proto.addresses import Address


def test_an_open_loopback_port_does_not_hand_out_keys_to_a_public_one(tmp_path):
    access = Access(SecuritySettings(state_dir=tmp_path), Address("127.0.0.1", 1), Address("0.0.0.0", 2))
    gate = Gate(access)
    gate._check("/layerline.v1.Coordinator/Status", "")
    gate._check("/layerline.v1.Admin/EditKeys", access.keyring.vault.current.admin_key)
    with pytest.raises(AccessError, match="admin key"):
        gate._check("/layerline.v1.Admin/EditKeys", "")
