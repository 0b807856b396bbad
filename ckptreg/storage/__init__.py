"""Finding and reading files, wherever they lie."""
