"""`zoo serve`: OpenAI's API for a language model, over HTTP."""
