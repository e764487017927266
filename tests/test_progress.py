import importlib
import importlib.util
import logging

from paddle_vit import progress


def test_a_script_that_only_imports_jupyters_kernel_gets_no_widget(monkeypatch, capsys):
    importlib.import_module("ipykernel")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: "installed")
    with progress.create_progress_bar("reading", total=2) as bar:
        bar.update()
    assert capsys.readouterr() == ("", "")


def test_messages_are_visible_by_default_and_follow_the_logger_level(capsys):
    progress.logger.info("visible")
    logging.getLogger("paddle_vit").setLevel(logging.WARNING)
    try:
        progress.logger.info("hidden")
    finally:
        progress.logger.setLevel(logging.INFO)
    assert capsys.readouterr() == ("", "visible\n")
