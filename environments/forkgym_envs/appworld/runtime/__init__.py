"""Real AppWorld, arranged for forking. Imported only in its side environment."""
