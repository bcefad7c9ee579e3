"""llama.cpp's GGUF files: one file with a model's settings, tokenizer and weights."""
