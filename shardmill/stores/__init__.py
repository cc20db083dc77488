"""Object stores through fsspec's clients, with one request for each operation."""
