import numpy as np
import pytest

from harness.config import Model
from harness.models.layers import Conv, Dense, Lstm
from harness.models.spec import ConvEncoderSpec
from harness.spaces.encoders import Image

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        (8, [(16, 4)]),
        (63, [(16, 32), (32, 16), (64, 8)]),
        (84, [(16, 21), (32, 11), (64, 6)]),
        (210, [(16, 53), (32, 27), (64, 14), (64, 7)]),
    ],
)
def test_the_default_convolutions_have_these_channels_and_sides(side, expected):
    encoder = ConvEncoderSpec.of(Image(0, side * side * 3, (side, side, 3), False), Model())
    assert [(layer.outputs, layer.output_sides[0]) for layer in encoder.layers] == expected


def test_a_dense_kernels_columns_have_the_norm_of_its_gain():
    kernel, bias = Dense(5, 3, gain=0.01).initial_weights(RNG)
    assert np.linalg.norm(kernel, axis=0) == pytest.approx([0.01] * 3) and not bias.any()


def test_a_convolution_starts_with_glorots_variance():
    kernel, _ = Conv(8, (9, 9), 24, 3, 1, "relu").initial_weights(RNG)
    assert kernel.var() == pytest.approx(2 / (9 * (8 + 24)), rel=0.1)


def test_an_lstm_starts_orthogonal_with_its_forget_gate_open():
    _, recurrent, bias = Lstm(4, 2).initial_weights(RNG)
    np.testing.assert_allclose(recurrent @ recurrent.T, np.eye(2), atol=1e-6)
    assert bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (3, 7), (4, 4)])
def test_orthogonal_weights_have_equal_singular_values(inputs, outputs):
    dense, _ = Dense(inputs, outputs, 0.5, is_orthogonal=True).initial_weights(RNG)
    conv, _ = Conv(inputs, (8, 8), outputs, 2, 1, "relu", is_orthogonal=True).initial_weights(RNG)
    assert dense.shape == (inputs, outputs) and dense.dtype == conv.dtype == np.float32
    for kernel, gain in ((dense, 0.5), (conv.reshape(-1, outputs), 2**0.5)):
        np.testing.assert_allclose(np.linalg.svd(kernel, compute_uv=False), gain, rtol=1e-5)
