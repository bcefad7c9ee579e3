"""The layers: modules that hold the parameters and settings of a functional operation."""
