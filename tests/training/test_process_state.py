import os

import pytest

from harness import usercode
from harness.training.tune.process_state import ProcessState, import_side_effect


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("import lib\nlib.reward = lambda: 1", 2),
        ("try:\n    pass\nexcept OSError:\n    mp.set_start_method('spawn')", 4),
        ("lib.TABLE['a'] *= 2", 1),
        ("'Words.'\nA = list(range(3))\nclass B:\n    def f(self): lib.x = 1", None),
        ("gym.register('A-v0')\nos.environ['A'] = '1'\nif __name__ == '__main__': main()", None),
    ],
)
def test_code_that_may_change_a_library_as_it_is_imported_is_found(tmp_path, code, line):
    (tmp_path / "env.py").write_text(code)
    assert import_side_effect(tmp_path) == (line and f"env.py, line {line},")


def test_a_module_in_a_folder_with_no_init_starts_afresh_too(tmp_path):
    (tmp_path / "plain_folder").mkdir()
    (tmp_path / "plain_folder/game.py").write_text("SEEN = []")
    (tmp_path / "entry.py").write_text("from plain_folder import game")
    state, folder = ProcessState(), os.getcwd()
    for _ in range(2):
        game = usercode.load(f"{tmp_path}/entry.py:game", "env.source")
        assert not game.SEEN and "LEAKED" not in os.environ and os.getcwd() == folder
        game.SEEN.append(1)
        os.environ["LEAKED"] = "yes"
        os.chdir(tmp_path)
        state.restore(frees_gpu=False)
