"""Checks and describes torch tensors before the core reads their memory."""
