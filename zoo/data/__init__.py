"""Reads data: what every kind shares is here, and each kind has a package."""
