from bench import gpu_check
from bench.gpu_check import Check


def test_the_limits_add_up_to_under_8_minutes():
    assert sum(check.seconds + gpu_check.GRACE_SECONDS for check in gpu_check.checks()) < 480


def test_it_goes_on_past_a_failure_and_a_hang_and_ends_with_one_table(capsys):
    planned = [
        Check("broken", ["-c", "raise ValueError('no luck\\nadvice')"], 60),
        Check("hanging", ["-c", "import time; time.sleep(600)"], 0.2),
        Check("sound", ["-S", "-c", "import cinn; print('found the checkout')"], 60),
    ]
    assert gpu_check.main(planned) == 1
    _, broken, hanging, sound = capsys.readouterr().out.splitlines()[-4:]
    assert "FAILED" in broken and "ValueError: no luck" in broken
    assert "TIMED OUT" in hanging
    assert "passed" in sound and "found the checkout" in sound
