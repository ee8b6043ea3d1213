"""`layerline doctor`: checks of this machine and its links, as a report with no secrets."""
