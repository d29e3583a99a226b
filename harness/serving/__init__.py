"""The HTTP policy server, for training from outside simulators and for serving trained policies."""
