import time

import pytest

from phys_mamba_ros.nodes.parameters import LAUNCH_ENV_VAR
from phys_mamba_ros.nodes.saved_state import SavedState

PARAMETERS = {"look": "vivid", "denoise": 2.0, "strength": 0.5}


@pytest.fixture(autouse=True)
def save_parameters(tmp_path, monkeypatch):
    monkeypatch.setenv(LAUNCH_ENV_VAR, str(tmp_path))
    state = SavedState("restore")
    state.save_parameters({"strength": 2.0})
    state.save_parameters(PARAMETERS)


def test_failed_restarts_revert_the_most_recently_changed_parameters():
    states = [SavedState("restore") for _ in range(5)]
    names = [list(state.values["parameters"]) for state in states]
    assert names == [list(PARAMETERS)] * 3 + [["look", "denoise"], ["look"]]
    assert states[2].get_revert_warning() is None
    assert states[4].get_revert_warning().endswith("repeated crashes: strength, denoise")
    states[4].save_parameters({"strength": 0.75})
    assert states[4].get_revert_warning().endswith("repeated crashes: denoise")


def test_restarts_after_a_long_uptime_keep_every_parameter():
    for _ in range(5):
        state = SavedState("restore")
        state.record_uptime(start_time=time.monotonic() - 60)
    assert state.values["parameters"] == PARAMETERS and state.restart_count == 5
