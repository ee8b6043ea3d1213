"""How keys and values are kept: quantized, in a sliding window, or as an endless stream."""
