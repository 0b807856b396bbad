"""To and from running torch jobs. Every module here but `writing` imports torch."""
