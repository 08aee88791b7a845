"""The user's model: unwrapping, copying and calling it, and training a template."""
