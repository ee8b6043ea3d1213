"""`layerline train`."""
