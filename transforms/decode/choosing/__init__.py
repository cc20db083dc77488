"""Which records are kept, and where they go."""
