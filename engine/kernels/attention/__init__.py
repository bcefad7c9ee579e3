"""Attention: the problem that every target gets, and the algorithms for any GPU."""
