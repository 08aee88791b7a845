"""How well a representation serves a task: error curves, held-out errors and their tests."""
