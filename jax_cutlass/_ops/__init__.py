"""The public functions: validation and sharding."""
