"""Between text and tokens: the vocabulary, the tokenizer, the chat template and the streamed answer."""
