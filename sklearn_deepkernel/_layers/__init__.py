"""`LayerExtractor` and its parts: layers' names, hooks, shapes, padding and pooling."""
