"""Runs a method's formulas on a model's weights, step by step."""
