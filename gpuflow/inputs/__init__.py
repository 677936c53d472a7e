"""Workflow files: text in, checked values out."""
