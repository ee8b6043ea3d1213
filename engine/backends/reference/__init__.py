"""Every op in plain NumPy. This is the specification that the other backends are tested against."""
