"""Transforms that change the model and keep its optimizer. See docs/how-to/model-changes.md.

They work under the names that the checkpoint has, so the later stages map the result as they would
any checkpoint of the new model.
"""
