"""How each family writes its reasoning and its tool calls: found from the chat template, read back
out of a reply, and demanded by a grammar."""
