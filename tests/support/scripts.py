"""One training script, written for each host. It has 4 steps an epoch, and a second a step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, timer

from pdp_lightning import PDP, PDPCallback, Pruner
from pdp_lightning._core import gauges
from tests.support.training import Net, load, loader, make_trainer, matrices, mlp, on, snapshot

HOSTS = ["lightning", "hugging_face", "loop"]


@dataclass
class Script:
    epochs: int = 10_000
    max_time: int | None = None
    patience: int | None = None
    stop_at: int | None = None
    loss: Callable[[int], float] = lambda step: max(40 - step, 0)
    """On validation, by step."""
    phases: dict = field(default_factory=dict)
    ranks: int = 1
    seconds_per_step: float = 1
    resume_at: int | None = None
    """From the checkpoint that an earlier run of the script has left."""
    save_at: int | None = None
    lands: bool = False
    delays: dict = field(default_factory=dict)
    """The seconds that some steps take besides."""
    rate: Callable[[int], float] | None = None
    """The learning rate, by step."""
    build: Callable[[], torch.nn.Module] = mlp
    fails_at: int | None = None

    def run(self, host):
        """The steps taken, the final and the best weights, and whether the mask is finished."""
        self.step = self.resume_at or 0
        self.settled_at, clock = None, SimpleNamespace(monotonic=self.seconds)
        with ExitStack() as stack:
            for module in (gauges, timer):
                stack.enter_context(patch.object(module, "time", clock))
            model, best, is_settled = getattr(self, host)()
        weights = snapshot(model)
        return SimpleNamespace(
            steps=self.step,
            weights=weights,
            sparsity=sparsity(weights),
            best=best and sparsity(best),
            is_settled=is_settled,
            settled_at=self.settled_at,
        )

    def seconds(self):
        delays = (seconds for step, seconds in self.delays.items() if step <= self.step)
        return self.seconds_per_step * self.step + sum(delays)

    def count_step(self, optimizer, pruning):
        self.settled_at = self.settled_at or (self.step if pruning.is_settled else None)
        if self.step == self.fails_at:
            raise ZeroDivisionError
        for group in optimizer.param_groups if self.rate else ():
            group["lr"] = self.rate(self.step)
        self.step += 1

    def lightning(self):
        script = self

        class Scripted(Net):
            def validation_step(self, batch, batch_idx):
                self.log("loss", float(script.loss(script.step)))

            def on_before_optimizer_step(self, optimizer):
                script.count_step(optimizer, callback)

        def after_step(trainer, model):
            trainer.should_stop |= self.step == self.stop_at

        callback = PDPCallback(0.8, record=False, **self.phases)
        saver = ModelCheckpoint("best", monitor="loss")
        judges = [EarlyStopping("loss", patience=self.patience), saver] if self.patience else []
        trainer = make_trainer(
            callback,
            *judges,
            on(train_batch_end=after_step),
            ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_epochs=(self.save_at or 0) // 4),
            max_epochs=self.epochs,
            max_time=self.max_time and {"seconds": self.max_time},
            devices=self.ranks,
            use_distributed_sampler=False,
            strategy="ddp" if self.ranks > 1 else "auto",
        )
        if self.lands:
            callback.land()
        saved = self.resume_at and f"step={self.resume_at}.ckpt"
        validation = loader(1) if self.patience else None
        self.model = model = Scripted(self.build)
        trainer.fit(model, loader(4), validation, ckpt_path=saved)
        best = judges and trainer.is_global_zero and load(saver.best_model_path)["state_dict"]
        return model, best, callback.is_settled

    def hugging_face(self):
        import transformers as hf

        from pdp_lightning.hf import PruningCallback

        class Stepping(hf.TrainerCallback):
            def on_pre_optimizer_step(_, *args, optimizer, **kwargs):
                self.count_step(optimizer, callback.pruner)

            def on_step_end(_, args, state, control, **kwargs):
                control.should_training_stop |= self.step == self.stop_at
                control.should_save |= self.step == self.save_at

        class Labelled(torch.nn.Module):
            def __init__(self, build):
                super().__init__()
                self.net = Net(build).net

            def forward(self, inputs, labels):
                logits = self.net(inputs)
                return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

        callback = PruningCallback(PDP(0.8, **self.phases), record=False, max_time=self.max_time)
        judged = {
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "save_total_limit": None if self.save_at else 1,
            "load_best_model_at_end": True,
            "metric_for_best_model": "scripted_loss",
        }
        usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
        arguments = hf.TrainingArguments(
            "out",
            per_device_train_batch_size=8,
            num_train_epochs=self.epochs,
            lr_scheduler_type="constant",
            learning_rate=0.005,
            restore_callback_states_from_checkpoint=True,
            **usual | (judged if self.patience else {}),
        )
        data = [{"inputs": x, "labels": y} for x, y in loader(4 * self.ranks).dataset]
        stoppers = [hf.EarlyStoppingCallback(self.patience)] if self.patience else []
        self.model = Labelled(self.build)
        trainer = hf.Trainer(
            self.model,
            arguments,
            train_dataset=data,
            eval_dataset=data[:2],
            callbacks=[callback, Stepping(), *stoppers],
            compute_metrics=lambda _: {"scripted_loss": float(self.loss(self.step))},
        )
        if self.lands:
            callback.land()
        trainer.train(self.resume_at and f"out/checkpoint-{self.resume_at}")
        return trainer.model, self.patience and snapshot(trainer.model), callback.pruner.is_settled

    def loop(self):
        self.model = model = Net(self.build)
        optimizer, best = model.configure_optimizers(), None
        shared = torch.nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model
        limits = {"steps_per_epoch": 4, "max_time": self.max_time, "patience": self.patience}
        pruner = Pruner(shared, optimizer, PDP(0.8, **self.phases), 4 * self.epochs, **limits)
        parts, batches = (model, optimizer, pruner), cycle(loader(4))
        for part, state in zip(parts, load("saved.pt") if self.resume_at else (), strict=False):
            part.load_state_dict(state)
        self.finish = pruner.finish
        if self.lands:
            pruner.land()
        while not pruner.should_stop:
            inputs, labels = next(batches)
            optimizer.zero_grad()
            pruner.before_forward()
            torch.nn.functional.cross_entropy(shared(inputs), labels).backward()
            pruner.before_step()
            self.count_step(optimizer, pruner)
            optimizer.step()
            pruner.after_step()
            if self.step == self.stop_at:
                pruner.land()
            if self.patience and self.step % 4 == 0 and pruner.note_score(self.loss(self.step)):
                best = snapshot(model)
            if self.step == self.save_at:
                torch.save([part.state_dict() for part in parts], "saved.pt")
        return model, best, pruner.is_settled


def sparsity(weights):
    return torch.cat([x.flatten() == 0 for x in matrices(weights).values()]).double().mean().item()
