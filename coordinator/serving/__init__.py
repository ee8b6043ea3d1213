"""Serves a model on the workers that its plan names: pipelines, and the requests that run on them."""
