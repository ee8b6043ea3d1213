"""What a model's layers and a step are described in: ops, programs, tensors and batches."""
