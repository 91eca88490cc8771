"""The fine-tuning example, on a tiny model."""

import dataclasses
import re

import decoder
import finetune
import generate
import numpy as np
import pytest
import time_finetune
from paths import DATA

pytestmark = pytest.mark.usefixtures("standard_promotion")

FOLDER = DATA / "granite"
TOKENS = np.load(FOLDER / "expected.npz")["tokens"].tolist()


def test_the_saved_model_has_learnt_the_text(tmp_path, capsys):
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS)))
    options = [f"--model={FOLDER}", "--steps=6", "--batch=1", f"--window={len(TOKENS) - 1}", "--rate=0.003", "--rank=4"]
    finetune.main([str(tmp_path / "text"), str(tmp_path / "tuned"), *options])
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert np.log(generate.perplexity(decoder.load(tmp_path / "tuned"), TOKENS)) < losses[-1] < losses[0] - 0.1
    assert (tmp_path / "tuned/tokenizer.json").exists()
    with pytest.raises(SystemExit):
        finetune.main([str(tmp_path / "text"), str(tmp_path / "tuned"), *options])
    assert "new or empty folder" in capsys.readouterr().err


def test_a_step_is_timed(capsys):
    config = dataclasses.replace(decoder.read_config(DATA / "granite"), num_hidden_layers=1)
    time_finetune.main(config, (4, 3, 32), steps=2, batch=1, window=8, rank=2)
    assert float(capsys.readouterr().out.split(": ")[1].split()[0]) > 0
