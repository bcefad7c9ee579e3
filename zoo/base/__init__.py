"""What every layer may use. Nothing here imports the engine."""
