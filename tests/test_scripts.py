"""What the scripts share. The installers are stand-ins, so nothing is fetched."""

import sys
from pathlib import Path

import pytest
from support.shell import sh, write

LIBRARY = Path(__file__).parents[1] / "scripts/lib.sh"


@pytest.mark.parametrize(
    ("python", "minors_ahead", "is_kept"),
    [(sys.executable, 0, True), (sys.executable, -1, True), (sys.executable, 1, False), ("/gone", 0, False)],
)
def test_an_environment_is_made_anew_if_its_python_is_too_old_or_gone(
    tmp_path, python, minors_ahead, is_kept
):
    files = {".venv/bin/uv": "#!/bin/sh\n", ".python-version": f"3.{sys.version_info.minor + minors_ahead}\n"}
    write(
        tmp_path,
        files
        | {
            "newer": '#!/bin/sh\necho "$@" >> asked; rm -f .venv/bin/python\n',
            "requirements.lock": "uv==1\n",
        },
    )
    (tmp_path / ".venv/bin/python").symlink_to(python)
    stand_ins = "chmod +x newer .venv/bin/uv; touch asked; find_python() { echo ./newer; }"
    asked = sh(f". {LIBRARY}; {stand_ins}; make_environment 2>/dev/null || true; cat asked", tmp_path)
    assert ("-m venv --clear .venv" not in asked) == is_kept
