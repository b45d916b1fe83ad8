"""Reads datasets as teams have them, validates them, and prepares decontaminated splits."""
