"""Turns text and conversations into a model's tokens, and tokens back into text."""

from zoo.tokenizer.base import Tokenizer as Tokenizer
