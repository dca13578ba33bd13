"""Holds what all optimizers share: turning a rule into a transformation, and walking trees."""
