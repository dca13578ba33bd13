"""Holds what the layers share: choosing between the kernels and torch, and both passes of each."""
