import copy
import pickle
import sys
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from pdp_lightning import PDPCallback
from tests.support.processes import run_apart
from tests.support.training import (
    METHODS,
    Net,
    assert_same,
    by_state,
    fit,
    load,
    loader,
    make_trainer,
    matrices,
    on,
    pruning_state,
    snapshot,
    soft_and_hard,
    timed,
    zeros,
)


class Watched(Net):
    def on_fit_start(self):
        self.validated = {}

    def validation_step(self, batch, batch_idx):
        self.validated[self.global_step] = snapshot(self)
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("weights_only", [False, True])
@soft_and_hard
def test_a_checkpoint_is_the_model_that_was_validated(method, weights_only, accelerator, tmp_path):
    saver = ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4, save_weights_only=weights_only
    )
    options = {"val_check_interval": 4, "accelerator": accelerator}
    callback = timed(method, 0.8, soft_validation=False)
    model = fit(saver, callback, model=Watched(), validate=True, **options)
    counts = []
    for step in range(4, 41, 4):
        path = tmp_path / f"step={step}.ckpt"
        assert list(load(path)["state_dict"]) == list(Net().state_dict())
        assert_same(loaded := Net.load_from_checkpoint(path), model.validated[step])
        counts.append(zeros(loaded))
    assert counts == sorted(counts)
    assert counts[0] == 0 < counts[3] < counts[5] == 720


def test_a_checkpoint_that_is_written_during_the_next_step():
    class Late(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert in_next_step.wait(60)
            super().save_checkpoint(*args, **kwargs)
            written.set()

    def let_it_write(trainer, model):
        if trainer.global_step == 24:
            in_next_step.set()
            assert written.wait(60)

    in_next_step, written = threading.Event(), threading.Event()
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=24)
    hook = on(before_optimizer_step=let_it_write)
    fit(saver, timed(PDPCallback, 0.8), hook, plugins=AsyncCheckpointIO(Late()))
    assert zeros(load("step=24.ckpt")["state_dict"]) == 720
    resumed = fit(timed(PDPCallback, 0.8), ckpt_path="step=24.ckpt")
    assert_same(resumed, fit(timed(PDPCallback, 0.8)))


def load_without_this_library():
    sys.modules.update(dict.fromkeys(name for name in sys.modules if "pdp_lightning" in name))
    assert [zeros(Net.load_from_checkpoint(f"{name}.ckpt")) for name in METHODS] == [720] * len(
        METHODS
    )


def test_checkpoints_load_without_this_library():
    for name, method in METHODS.items():
        fit(method(0.8), max_steps=4).trainer.save_checkpoint(f"{name}.ckpt")
    assert run_apart(load_without_this_library) == [0]


@pytest.mark.parametrize("hook", ["after_backward", "before_optimizer_step"])
@by_state
def test_a_checkpoint_from_inside_a_step(method, hook):
    def save(trainer, model):
        if trainer.global_step == 16:
            trainer.save_checkpoint("inside.ckpt")

    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    assert_same(fit(method(0.8), on(**{hook: save}), saver), fit(method(0.8)))
    inside, before = load("inside.ckpt"), load("step=16.ckpt")
    assert_same(inside["state_dict"], before["state_dict"])
    for name, entry in pruning_state(before)["layers"].items():
        saved = pruning_state(inside)["layers"][name]
        assert_same(saved["tensors"]["weight"], entry["tensors"]["weight"])


@pytest.mark.parametrize("accumulate", [1, 4])
@by_state
def test_saving_validating_and_copying_do_not_change_training(method, accumulate, accelerator):
    def disturb(trainer, model):
        trainer.save_checkpoint("full.ckpt")
        trainer.save_checkpoint("weights.ckpt", weights_only=True)
        copy.deepcopy(model).net[0].weight.data.zero_()

    options = {"accumulate_grad_batches": accumulate, "accelerator": accelerator, "max_epochs": 3}
    disturbed = fit(
        on(train_batch_end=disturb), method(0.8), validate=True, val_check_interval=3, **options
    )
    assert_same(disturbed, fit(method(0.8), **options))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_during_the_run_is_pruned_independent_and_trainable(clone):
    callback, copies = PDPCallback(0.8), []

    def take(trainer, model):
        copies.append((clone(model), clone(callback), snapshot(model)))

    fit(on(train_epoch_end=take), callback)
    twin, twin_callback, then = copies[3]
    assert_same(twin, then)
    assert_same(twin_callback.masks(), {name: w != 0 for name, w in matrices(then).items()})
    assert zeros(twin) == 720
    assert zeros(fit(PDPCallback(0.9, keep_zeros=True), model=twin)) == 810


def test_test_and_predict_use_the_hard_mask(accelerator):
    trainer = make_trainer(PDPCallback(0.8), ModelCheckpoint("."), accelerator=accelerator)
    trainer.fit(model := Net(), loader())
    [(inputs, labels)] = data = loader(1)
    plain = Net()
    plain.load_state_dict(model.state_dict())
    assert zeros(plain) == 720
    torch.testing.assert_close(trainer.predict(model, data)[0], plain(inputs))
    [scores] = trainer.test(Net(seed=1), data, ckpt_path="best", verbose=False)
    assert scores["test_loss"] == pytest.approx(plain.loss((inputs, labels)).item(), rel=1e-5)
