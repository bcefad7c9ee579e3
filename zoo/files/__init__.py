"""Reads files as people save them, and writes them whole or not at all."""
