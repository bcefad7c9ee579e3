"""Matrix products and convolutions: what a template is given, and those for any GPU."""
