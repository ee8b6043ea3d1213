"""`layerline ray`: a worker on every node of a Ray cluster. Only `command` may be imported without Ray."""
