"""Runs a program on a backend: a stage, and what is built on one."""
