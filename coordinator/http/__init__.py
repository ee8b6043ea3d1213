"""The HTTP front end: OpenAI's API, and llama-server's additions to it."""
