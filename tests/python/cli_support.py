"""What the tests of the `longfold` command share."""

import json
from pathlib import Path

CAPTURE = Path(__file__).parents[1] / "data" / "smollm2_qkv.npz"
TEXT = "".join(f"Line {number} says that Zoë likes tea.\n" for number in range(14))


def result_of(outcome):
    status, out, err = outcome
    assert (status, err) == (0, "")
    return json.loads(out)


def assert_refused(outcome, message):
    status, out, err = outcome
    assert status in (1, 2)
    assert out == ""
    assert err.count("\n") == 1
    assert err.startswith("longfold: ")
    assert message in err
