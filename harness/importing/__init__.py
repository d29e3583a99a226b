"""An experiment of the retired `rllib train` command, or a params.json, in; ours out."""

from harness.importing.translation import Translated, translate

__all__ = ["Translated", "translate"]
