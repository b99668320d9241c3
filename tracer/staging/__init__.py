"""Runs a call as compiled stages, with Python between them."""
