"""The pure tensor graph: nodes, their constructors, and their gradients."""
