"""The web page on --http, and what it reads. The page itself is in static/, and is served as it is."""
