"""The one place that moves tensor bytes: threads, memory, checksums and publication."""
