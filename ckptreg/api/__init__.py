"""The functions that users call. They join the registry, the plugins and the engine."""
