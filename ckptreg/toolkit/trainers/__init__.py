"""Trainers: a step folder is a table of parts, and the registry's formats hold the parts."""
