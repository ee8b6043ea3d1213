"""What the GPU backends share. Each keeps its own lowering and kernels."""
