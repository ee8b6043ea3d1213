"""LoRA training: examples, the forward and backward programs of a stage, the optimizer and checkpoints."""
