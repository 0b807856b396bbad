"""Loading into running torch jobs, and saving from them. Importing `writing` needs no torch."""
