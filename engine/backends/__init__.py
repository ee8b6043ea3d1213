"""Backends compile programs for a device. Each is imported only when it is probed or chosen."""
