"""`layerline bench`: speed as a client sees it."""
