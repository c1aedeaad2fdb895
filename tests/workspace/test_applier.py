"""The process that applies a patch."""

import shutil
import subprocess
import sys
from pathlib import Path

import fumehood


def test_it_runs_the_owners_own_fumehood_and_not_another_that_is_installed(project, state, tmp_path):
    own = shutil.copytree(Path(fumehood.__file__).parent, tmp_path / "own/fumehood")
    with (own / "workspace/transaction.py").open("a") as module:
        module.write(f"open({str(tmp_path / 'imports')!r}, 'a').write('.')\n")
    owner = f"""import sys; sys.path.insert(0, {str(own.parent)!r}); import fumehood
box = fumehood.Sandbox(workspace='.'); box.exec('echo two > app.txt'); box.apply()"""
    subprocess.run([sys.executable, "-c", owner], check=True)
    assert ((project / "app.txt").read_text(), (tmp_path / "imports").read_text()) == ("two\n", "..")
