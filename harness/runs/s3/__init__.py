"""Runs at s3:// addresses."""
