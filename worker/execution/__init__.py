"""Loads the stages that a worker is given, and runs their steps."""
