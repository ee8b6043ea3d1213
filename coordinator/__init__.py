"""The coordinator decides: who holds which layers, which pages hold what, and what each step computes."""
