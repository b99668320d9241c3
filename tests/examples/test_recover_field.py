from examples import recover_field


def test_the_field_is_recovered_through_the_solver(tmp_path):
    assert recover_field.main(tmp_path / "field.png", n=14, rounds=80) < 0.15
    assert (tmp_path / "field.png").read_bytes().startswith(b"\x89PNG")
