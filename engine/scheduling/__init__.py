"""Decides what each step computes, and which pages hold what. No sockets, clocks or tensors."""
