"""A chat in the terminal: its input, its commands, and how answers are shown."""
