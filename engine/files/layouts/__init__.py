"""How each tool lays its models out on disk. Nothing here writes, or raises for what it finds."""
