from torch.nn.functional import cross_entropy

from pdp_lightning import PDP, Pruner
from tests.support.training import Net, loader, sgd


def one_epoch(model, optimizer, pruner, batches):
    for batch in batches:
        optimizer.zero_grad()
        pruner.before_forward()
        model.loss(batch).backward()
        pruner.before_step()
        optimizer.step()
        pruner.after_step()


def fabric_loop(fabric, resume=False):
    """Five epochs of four batches, each shared between the ranks. It saves after the second."""
    original = Net().double()
    model, optimizer = fabric.setup(original, sgd(original.parameters()))
    pruner = Pruner(model, optimizer, PDP(0.8), steps=20)
    state = {"model": model, "optimizer": optimizer, "pruner": pruner}
    if resume:
        fabric.load("fabric.ckpt", state)
    for epoch in range(2 if resume else 0, 5):
        for batch in loader(4):
            inputs, labels = (x[fabric.global_rank :: fabric.world_size] for x in batch)
            optimizer.zero_grad()
            pruner.before_forward()
            fabric.backward(
                cross_entropy(model(fabric.to_device(inputs).double()), fabric.to_device(labels))
            )
            pruner.before_step(optimizer)
            optimizer.step()
            pruner.after_step()
        if epoch == 1:
            fabric.save("fabric.ckpt", state)
    assert list(pruner.masks()) == ["net.0.weight", "net.2.weight", "net.4.weight"]
    return original
