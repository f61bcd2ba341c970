"""The recipe schema and the built-in recipes."""
