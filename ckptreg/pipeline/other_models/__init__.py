"""Models that have no family here. The installed transformers is asked about them.

`child` runs in a process of its own. It runs transformers' conversions on tensors without data, and
answers with recipes, which this process follows on lazy tensors.
docs/how-to/other-models.md has the rest.
"""
