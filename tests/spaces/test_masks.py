import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from harness.spaces.actions import ActionCodec
from harness.spaces.masks import read_masks


@pytest.mark.parametrize(
    "mask", [[1, 0, 0, 1, 1], ([1, 0], np.array([0, 1, 1])), {"y": [0, 1, 1], "x": [True, False]}]
)
def test_a_mask_may_be_flat_or_nested(mask):
    codec = ActionCodec(Dict(x=Discrete(2), y=Discrete(3), z=Box(0, 1, (1,))))
    allowed = read_masks([mask, None, [0] * 5], np.array([True, True, False]), codec, str)
    assert allowed.astype(int).tolist() == [[1, 0, 0, 1, 1, 1, 1], [1] * 7, [1] * 7]
