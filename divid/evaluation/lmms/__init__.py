"""Divid as a model of lmms-eval."""
