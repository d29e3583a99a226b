"""Batched environments, in which one object steps many worlds."""
