import re

import pytest
from helpers import run_python

from paddle_vit.cli import main
from paddle_vit.cli.options import COMMAND_DESCRIPTIONS, build_parser
from paddle_vit.config import RECIPE_FIELDS
from paddle_vit.recipes import RECIPES


@pytest.fixture
def read_help(capsys, monkeypatch):
    def read(*arguments):
        monkeypatch.setenv("COLUMNS", "80")
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    return read


@pytest.mark.parametrize("command", COMMAND_DESCRIPTIONS)
def test_help_is_short_and_starts_with_valid_examples(read_help, command):
    lines = read_help(command, "--help").splitlines()
    assert len(lines) <= 70 and max(map(len, lines)) <= 80
    assert lines[4] == "examples:"
    for example in lines[5 : lines.index("", 5)]:
        assert build_parser().parse_args(example.split(">")[0].split()[1:]).command == command


def test_every_option_is_described():
    (commands,) = build_parser(all_fields=True)._subparsers._group_actions
    actions = [action for parser in commands.choices.values() for action in parser._actions]
    assert len(actions) > 100 and all(action.help for action in actions)


def test_train_help_lists_recipes_and_help_all_lists_fields(read_help):
    short, full = read_help("train", "--help"), read_help("train", "--help-all")
    assert set(re.findall(r"^  ([a-z][\w-]+)  .*; .*\d", short, re.MULTILINE)) == set(RECIPES)
    assert all(f"--{field.name.replace('_', '-')}" in full for field in RECIPE_FIELDS)
    assert "--muon-lr" not in short


def test_help_imports_no_paddle():
    process = run_python("-X", "importtime", "-m", "paddle_vit.train", "--help-all")
    assert process.returncode == 0 and b"--muon-lr" in process.stdout
    assert not re.search(rb" (paddle|numpy)\s*$", process.stderr, re.MULTILINE)
