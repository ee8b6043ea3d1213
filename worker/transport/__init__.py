"""Carries steps and their hidden states from worker to worker."""
