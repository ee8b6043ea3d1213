"""Addresses, gRPC channels, discovery, and delivery across broken connections."""
