"""TensorFlow's fast paths for a GPU: XLA, which a CPU has too, and a stand-in for cuDNN."""

import numpy as np
import pytest

from harness.plan.trial import FastPaths
from tests.backends.support import assert_learn_alike, only_on, sample, scrambled
from tests.learning import test_stack
from tests.placement.models import config_of
from tests.support import warned

COMPILED = FastPaths((("a", "b"),), compiles_on_gpu=True)


@pytest.fixture
def tf(framework):
    only_on(framework, "tensorflow")
    import tensorflow

    return tensorflow


def in_onnx(build, config):
    return build(config, paths=test_stack.in_onnx("a", "b"), envs_per_runner=6)


@pytest.mark.parametrize("name", ["masked, clipped", "attention, gru"])
def test_a_compiled_stack_learns_as_onnx_runtime_does(build, tf, name):
    compiled = build(config := test_stack.config_of(name), paths=COMPILED, envs_per_runner=6)
    assert_learn_alike(compiled, in_onnx(build, config), iterations=2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda x: 2 * x, "its result differs from a plain step's"), (np.ones, "it failed with")],
)
def test_a_fault_of_xla_is_reported_and_the_plain_step_is_used(
    build, tf, monkeypatch, fault, cause
):
    def function(work, *arguments, jit_compile=False, stock=tf.function, **options):
        def wrong(inputs):
            return {key: fault(each) for key, each in work(inputs).items()}

        return wrong if jit_compile else stock(work, *arguments, **options)

    monkeypatch.setattr(tf, "function", function)
    config = test_stack.config_of("discrete")
    result = build(config, paths=COMPILED, envs_per_runner=6).step().row()
    assert warned(result, f"XLA, as {cause}")
    expected = in_onnx(build, config).step().row()["policies"]["a"]
    assert result["policies"]["a"] == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def with_a_gpu(tf, monkeypatch):
    from harness.backends.tensorflow import device, ops

    for module in (device, ops):
        monkeypatch.setattr(module, "has_gpu", lambda: True)
    ops.cudnn_failure.cache_clear()
    yield
    ops.cudnn_failure.cache_clear()


def as_cudnn(tf, calls):
    """Its weights are in the order in which Keras gives them to that operation."""

    def run(*, input, input_h, input_c, params, rnn_mode, **_):
        calls.append(rnn_mode)
        h, size, width = input_h[0], input_h.shape[-1], input.shape[-1]
        gates = (4 if rnn_mode == "lstm" else 3) * size
        w, r, b_w, b_r = tf.split(params, [gates * width, gates * size, gates, gates])
        c, outputs = input_c[0] if rnn_mode == "lstm" else h, []
        for x in tf.unstack(input):
            new = tf.matmul(x, tf.reshape(w, (gates, width)), transpose_b=True) + b_w
            old = tf.matmul(h, tf.reshape(r, (gates, size)), transpose_b=True) + b_r
            if rnn_mode == "lstm":
                i, f, g, o = tf.split(new + old, 4, 1)
                c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
                h = tf.sigmoid(o) * tf.tanh(c)
            else:
                reset, keep, _ = tf.split(tf.sigmoid(new + old), 3, 1)
                candidate = tf.tanh(new[:, -size:] + reset * old[:, -size:])
                h = (1 - keep) * candidate + keep * h
            outputs.append(h)
        return tf.stack(outputs), h[None], c[None], None, None

    return run


@pytest.mark.parametrize("name", ["lstm", "gru, central critic"])
def test_a_recurrent_layer_goes_to_cudnn_in_its_layout(build, tf, with_a_gpu, monkeypatch, name):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", as_cudnn(tf, calls := []))
    config = test_stack.config_of(name)
    fused = build(config, paths=COMPILED, envs_per_runner=6, eager=True)
    calls.clear()
    assert_learn_alike(fused, in_onnx(build, config), iterations=2)
    assert set(calls) == {name.partition(",")[0]}


@pytest.mark.parametrize("model", ["convolution", "attention, lstm and central critic"])
def test_acting_as_on_a_gpu_gives_onnx_runtimes_rows(build, tf, monkeypatch, model):
    from harness.backends.tensorflow import backend

    def named_gpu(*arguments, stock=backend.device, **options):
        (device := stock(*arguments, **options)).name = "gpu:0"
        return device

    monkeypatch.setattr(backend, "device", named_gpu)
    config, shared = config_of(model, "PPO", "tensorflow"), frozenset({"shared"})
    acting = FastPaths(acting_on_gpu=shared, keeping_bytes=shared if "conv" in model else set())
    there, host = (scrambled(build(config, paths=paths)) for paths in (acting, None))
    found, expected = (sample(each)["shared"].columns["action_logp"] for each in (there, host))
    assert not there.runners.local_worker.models.failures
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_without_eager_tracing_nothing_is_compiled(build, tf, monkeypatch):
    trainer = build(test_stack.config_of("discrete"), paths=COMPILED, envs_per_runner=6, eager=True)
    monkeypatch.delattr(tf, "function")
    assert not warned(trainer.step().row(), "fast path")


def test_where_cudnn_fails_that_is_reported_and_it_learns_without(build, with_a_gpu):
    trainer = build(test_stack.config_of("lstm"), paths=COMPILED, envs_per_runner=6, eager=True)
    assert warned(trainer.step().row(), "cuDNN, as it failed with")
