"""Devices: their memory, and the replay of plans on them."""
