"""The fleet file: its schema, reading it, and following its edits."""
