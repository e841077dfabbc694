"""examples/finetune_hf.py refuses bad flags before it loads a model."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("pipeloom.executor", exc_type=ImportError)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--batch-size -1", "--batch-size must be at least 1"),
        ("--text missing.txt", "there is no file missing.txt"),
        (f"--save {__file__}", "File exists"),
    ],
)
def test_names_the_flag(
    root: Path, capsys: pytest.CaptureFixture[str], flags: str, message: str
) -> None:
    example = runpy.run_path(str(root / "examples" / "finetune_hf.py"))
    with pytest.raises(SystemExit, match="2"):
        example["main"](flags.split())
    assert message in capsys.readouterr().err
