"""Gets a stage its tensors, and keeps them on disk."""
