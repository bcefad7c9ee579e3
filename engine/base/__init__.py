"""What every stage shares: dtypes, operations, index arithmetic, errors and settings."""
