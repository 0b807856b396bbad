"""The canonical form and its geometry. Nothing here opens a file."""
