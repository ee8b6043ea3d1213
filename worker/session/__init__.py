"""A worker's connection to its coordinator."""
