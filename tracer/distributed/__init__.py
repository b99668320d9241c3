"""Collectives on trees of arrays, and layers that are sharded across ranks."""
