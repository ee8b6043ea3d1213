"""Between text and tokens: the vocabulary, the tokenizer and the streamed answer."""
