"""Holds the base classes and the gradient hooks that all optimizers share."""
