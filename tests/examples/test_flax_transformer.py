import jax
import numpy as np


def test_the_losses_fall_and_match_jaxs(tmp_path):
    from examples import flax_transformer

    with jax.enable_x64(False):
        ours, theirs = flax_transformer.main(tmp_path / "losses.png", steps=50, width=32).values()
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=0, atol=1e-3)
    assert ours.losses[-1] < 0.7 * ours.losses[0]
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
