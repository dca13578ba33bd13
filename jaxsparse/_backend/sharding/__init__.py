"""Runs the operations on tables that are sharded over a mesh of devices."""
