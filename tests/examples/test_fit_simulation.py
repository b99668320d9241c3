import numpy as np

from examples import fit_simulation


def test_the_fit_recovers_the_parameters_and_draws_its_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(fit_simulation, "NOISE", 0.0)  # So that a short run determines them.
    fitted = fit_simulation.main(tmp_path / "fit.png", steps=24)
    np.testing.assert_allclose(fitted, fit_simulation.TRUTH, rtol=0.02)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
