"""The HTTP front end: OpenAI's API with llama-server's additions, and Anthropic's and Ollama's APIs."""
