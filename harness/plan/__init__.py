"""Decides a trial's cores, GPUs, memory and fast paths, with a reason for each choice."""
