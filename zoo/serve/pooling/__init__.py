"""The routes that give one result for a whole input: embeddings, reranking and classes."""
