"""Text, chats, labelled texts and questions: from their files to batches of tokens."""
