"""The steps that a recipe is made of."""
