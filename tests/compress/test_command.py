"""`pdp compress`, on tiny models in folders."""

import json
import re
from pathlib import Path
from random import Random

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from pdp_lightning import has_pattern
from pdp_lightning.experiments.cli import main
from pdp_lightning.experiments.ship import compress as command
from pdp_lightning.experiments.ship import rivals
from tests.patterns.test_heads import build

WORDS = [f"w{number}" for number in range(20)]


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    """Exporting to ONNX takes seconds, so one test does it for all."""
    monkeypatch.setattr(rivals, "least_seconds", lambda calls, _: [1] * len(calls))
    if "int8" not in request.node.name:
        monkeypatch.setattr(command, "_int8_rival", lambda *_: {})
    words = Random(0)
    lines = (" ".join(words.choices(WORDS[1:], k=words.randint(3, 9))) for _ in range(60))
    Path("text.txt").write_text("\n".join(lines))


def stored(name):
    model = hf.T5ForConditionalGeneration(T5) if name == "t5" else build(name)[0]
    model.save_pretrained("model")
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", **names).save_pretrained(
        "model"
    )
    return model


T5 = hf.T5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=32, num_layers=2, decoder_start_token_id=0)


def run(goal, data="text.txt", out="small", model="model"):
    usual = f"--data {data} --out {out} --steps 4 --batch-size 4 --max-length 8 --device cpu"
    main(["compress", model, *usual.split(), *goal.split()])


def refusal(capsys, *args, **options):
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match="2"):
        run(*args, **options)
    assert set(Path().rglob("*")) == before
    return capsys.readouterr().err


def test_a_smaller_model_keeps_its_head_and_comes_with_int8(capsys):
    dense = stored("bert")
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text("{}")
    run("--macs 0.8 --int8")
    small = hf.AutoModelForSequenceClassification.from_pretrained("small")
    assert small.config.intermediate_size == 32
    assert small.classifier.weight.shape == dense.classifier.weight.shape
    assert Path("small/1_Pooling/config.json").read_text() == "{}"
    assert sorted(x.name for x in Path().iterdir()) == ["model", "small", "text.txt"]
    tokenizer = hf.AutoTokenizer.from_pretrained("small")
    batch = tokenizer(["w1 w2 w3", "w4", "w5 w6"], padding=True, return_tensors="np")
    [logits] = onnxruntime.InferenceSession("small/model.int8.onnx").run(None, dict(batch))
    wanted = small(**{name: torch.tensor(x) for name, x in batch.items()}).logits.detach()
    np.testing.assert_allclose(logits, wanted, atol=0.15)
    table = capsys.readouterr().out.partition("Wrote small.")[2]
    rows = re.findall(r"^([a-z][\w(), ]+?) +([\d.]+)% ", table, re.MULTILINE)
    names = ["dense", "int8 (ONNX)", "bfloat16", "pruned", "pruned, int8 (ONNX)"]
    assert [name for name, _ in rows] == names


@pytest.mark.parametrize(
    ("name", "kind", "layer", "method"),
    [
        ("gpt2", hf.AutoModelForCausalLM, "transformer.h.1.mlp.c_fc", "pdp"),
        ("llama", hf.AutoModelForCausalLM, "model.layers.0.mlp.up_proj", "wanda"),
        ("t5", hf.AutoModelForSeq2SeqLM, "decoder.block.1.layer.1.EncDecAttention.k", "sparsegpt"),
    ],
)
def test_models_that_write(name, kind, layer, method):
    stored(name)
    run(f"--pattern 2:4 --method {method}")
    small = kind.from_pretrained("small")
    assert has_pattern(small.get_submodule(layer), "2:4")
    assert small.config.use_cache


def test_agreement_is_over_real_tokens():
    model, inputs = build("bert")
    encoder, real = model.bert, inputs["attention_mask"][..., None]
    dense = rivals.Form.in_torch(encoder)
    noisy = rivals.Form(lambda batch: dense.run(batch).where(real, 9.0), 0)
    turned = rivals.Form(lambda batch: -dense.run(batch), 0)
    table = rivals.compare(encoder, {"dense": dense, "noisy": noisy, "turned": turned}, [inputs])
    assert [row[1] for row in table.rows] == ["1.000", "1.000", "-1.000"]


def test_images(capsys):
    build("vit")[0].save_pretrained("model")
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path("model/preprocessor_config.json").write_text(json.dumps(config))
    Path("images/cats").mkdir(parents=True)
    Path("images/._0.JPG").write_text("What a Mac leaves behind.")
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 255, (36, 20, 24), np.uint8)
    ):
        Image.fromarray(pixels).save(f"images/cats/{number}.JPG")
    run("--sparsity 0.5", data="images")
    assert "on 4 inputs that were held back" in capsys.readouterr().out
    assert Path("small/preprocessor_config.json").exists()
    Path("images/cats/3.JPG").write_text("No image.")
    assert "3.JPG cannot be read" in refusal(capsys, "--sparsity 0.5", data="images", out="other")


def test_it_goes_on_after_an_interruption(monkeypatch):
    stored("bert")
    run("--sparsity 0.5", out="unbroken")
    steps, step = [], torch.optim.Adam.step

    def fails_once(optimizer):
        steps.append(1)
        if len(steps) == 5:
            raise KeyboardInterrupt
        step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", fails_once)
    with pytest.raises(SystemExit, match="130"):
        run("--sparsity 0.5")
    assert not Path("small").exists()
    run("--sparsity 0.5")
    assert len(steps) == 9
    ours, theirs = (Path(x, "model.safetensors").read_bytes() for x in ("small", "unbroken"))
    assert ours == theirs


def test_a_file_from_windows_reads_as_a_clean_one():
    stored("bert")
    text = Path("text.txt").read_text()
    Path("windows.txt").write_text(text.replace("\n", " \n\n"), "utf-8-sig", newline="\r\n")
    for name in ("text", "windows"):
        run("--sparsity 0.5 --method wanda", data=f"{name}.txt", out=name)
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("text", "windows")}) == 1


def test_bad_input_is_refused_before_any_work(capsys):
    stored("bert")
    Path("few.txt").write_text("w1 w2\n" * 100)
    Path("wide.txt").write_text("w1 w2", "utf-16")
    assert "has 1 different lines, and 36 are" in refusal(capsys, "--macs 0.8", data="few.txt")
    assert "not text in UTF-8" in refusal(capsys, "--macs 0.8", data="wide.txt")
    assert "takes text, and model cannot" in refusal(capsys, "--macs 0.8", data="model")
    assert "model is in the way" in refusal(capsys, "--macs 0.8", out="model")
    assert "./none could not be loaded" in refusal(capsys, "--macs 0.8", model="./none")
    assert "give a goal" in refusal(capsys, "")
    assert "cannot be met" in refusal(capsys, "--macs 0.1 --even")
    assert "no device gpu" in refusal(capsys, "--macs 0.8 --device gpu")
    Path("model/modules.json").write_text('[{"path": "../other"}]')
    assert "outside its folder" in refusal(capsys, "--macs 0.8")


def test_a_models_own_code_is_not_run(capsys):
    Path("model").mkdir()
    Path("model/own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("model/config.json").write_text(json.dumps(config))
    assert "no code of its own" in refusal(capsys, "--macs 0.8")
