"""Chooses who holds which layers. Pure functions of plain data: no sockets, clocks or weights."""
