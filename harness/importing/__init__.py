"""Translates a file of the retired `rllib train` command, or a params.json, into our YAML."""

from harness.importing.translation import Translated, translate

__all__ = ["Translated", "translate"]
