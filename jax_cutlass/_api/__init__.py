"""The public functions. Each checks its arguments, and then calls a rule."""
