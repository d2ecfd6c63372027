import threading
from types import SimpleNamespace

import pytest

import tpunb
from tpunb.client.notebook import choices
from tpunb.client.notebook.advice import directed_at, in_commands
from tpunb.client.notebook.current import in_use
from tpunb.protocol.messages import Raised
from tpunb.widgets.live import LiveWidget


def test_advice_is_worded_for_the_terminal_and_for_another_slice():
    text = "%tpu_wait joins it. Send it with: %tpu_push x. %tpu_stop --on a, or %tpu_slice."
    assert directed_at("b", text) == text.replace("wait", "wait --on b").replace("push", "push --on b")  # fmt: skip
    assert in_commands("%tpu_saves lists them, not %tpu_fit") == "tpunb saves lists them, not %tpu_fit"  # fmt: skip


def test_the_users_own_error_is_never_reworded():
    error = tpunb.CellError("ValueError: try %tpu_load\n%tpu_restart ends it.")
    raised = Raised(hosts=[0], name="ValueError", message="try %tpu_load", traceback="")
    error.result = SimpleNamespace(errors=[raised])
    assert in_commands(error) == "ValueError: try %tpu_load\ntpunb restart ends it."


def test_an_abandoned_connection_does_not_undo_a_later_choice(monkeypatch):
    for name in ("cluster", "failed_connect", "connecting"):
        monkeypatch.setattr(in_use, name, None)

    def connect(target):
        if target == "local":
            return tpunb.connect(target)
        choices.switch_cluster("local")
        raise tpunb.ClusterError("It timed out.")

    monkeypatch.setattr(choices, "connect", connect)
    with pytest.raises(tpunb.ClusterError):
        choices.switch_cluster("slow")
    assert choices.cluster_in_use().name == "local"


@pytest.mark.filterwarnings("ignore:Deprecated in traitlets")  # by the lowest ipywidgets
def test_a_fault_in_a_widgets_thread_is_shown_and_frees_its_buttons():
    class Faulty(LiveWidget):
        _esm = "export default {}"

        def act(self, action, details):
            raise KeyError(action)

    widget, changed = Faulty(data={"working": "release"}), threading.Event()
    widget.observe(lambda _: changed.set(), "data")
    widget._on_message({"action": "release"}, None)
    assert changed.wait(30) and widget.data["working"] is None
    assert "KeyError: 'release'" in widget.data["error"]
    widget.close()
