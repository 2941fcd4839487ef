"""test_distributed.py runs this loop in two processes."""

import lightning as L
import pytest

from pdp_lightning import PDPCallback
from tests.support.loops import fabric_loop
from tests.support.training import Net, assert_same, fit, loader, sgd


def test_fabric_trains_and_resumes_as_the_trainer_does():
    expected = fit(PDPCallback(0.8), data=loader(4), precision="64-true", model=Net().double())
    assert_same(fabric_loop(L.Fabric(accelerator="cpu", devices=1)), expected, 1e-6)
    assert_same(fabric_loop(L.Fabric(accelerator="cpu", devices=1), resume=True), expected, 1e-6)


def test_a_callback_given_to_fabric_is_refused():
    fabric, model = L.Fabric(accelerator="cpu", devices=1, callbacks=[PDPCallback(0.8)]), Net().net
    with pytest.raises(TypeError, match=r"would prune nothing in Fabric.*Pruner"):
        fabric.setup(model, sgd(model.parameters()))
