"""Chat: from messages and tools to a prompt, and from the model's text to reasoning, content and tool calls."""
