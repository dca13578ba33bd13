"""Defines every operation in XLA, and holds the forms tuned for CPUs and GPUs."""
