import signal

import pytest

from paddle_vit.data import factory

# Under nohup a run leaves SIGHUP ignored, but some tests send it.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path_factory, monkeypatch):
    """No test sees the user's datasets or reaches a real mirror."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setattr("pathlib.Path.home", lambda: home)
    monkeypatch.delenv("PADDLE_VIT_DATA", raising=False)
    offline = {name: (entry[0], (), entry[2]) for name, entry in factory.DOWNLOADS.items()}
    monkeypatch.setattr(factory, "DOWNLOADS", offline)
