"""Training jobs, which run beside the served models."""
