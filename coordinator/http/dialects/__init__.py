"""Other APIs for chat. Each turns its body into the same `Request`, and the same `Piece`s into its own events."""
