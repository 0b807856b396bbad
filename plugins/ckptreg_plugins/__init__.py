"""The formats and architectures that come with ckptreg. Each is found by its entry point."""
