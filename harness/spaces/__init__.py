"""Gymnasium spaces, and the codecs between their values and flat rows of numbers."""
