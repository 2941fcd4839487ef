"""Each method from its formulas, with plain autograd and a sort. Shares no code with the package.

All run for 40 steps: 6 of warm-up, 18 of ramp and 8 of annealing.
"""

import math

import torch
from torch.func import functional_call
from torch.nn.functional import cross_entropy

STEPS, WARMUP, RAMP, ANNEAL = 40, 6, 18, 8


def clip(value):
    return min(max(value, 0), 1)


def lowest(scores, count):
    """Keep masks, and the value midway across the cut."""
    values, order = torch.cat([s.detach().flatten() for s in scores]).sort(stable=True)
    keep = torch.ones_like(values, dtype=torch.bool)
    keep[order[:count]] = False
    parts = keep.split([s.numel() for s in scores])
    middle = float(values[count - 1] + values[count]) / 2 if count else 0.0
    return [part.view_as(s) for part, s in zip(parts, scores, strict=True)], middle


class Magnitude:
    def __init__(self, sparsity, every=1):
        self.sparsity, self.every = sparsity, every

    def start(self, weights, optimizer):
        self.weights, self.optimizer = weights, optimizer
        self.keep = [torch.ones_like(w, dtype=torch.bool) for w in weights]
        self.final = round(self.sparsity * sum(w.numel() for w in weights))
        self.thresholds, self.step = [0.0] * len(weights), 0

    def count(self):
        return round(self.final * (1 - (1 - clip((self.step - WARMUP) / RAMP)) ** 3))

    def scores(self):
        return self.weights

    def update(self):
        if self.step % self.every == 0 or self.step == WARMUP + RAMP:
            self.keep, middle = lowest([x.abs() for x in self.scores()], self.count())
            self.thresholds = [middle] * len(self.weights)

    def before_step(self):
        pass

    def hard(self):
        return [w * keep for w, keep in zip(self.weights, self.keep, strict=True)]

    def effective(self):
        return self.hard()


class PDP(Magnitude):
    def tau(self, t):
        return 0.3 * t**2 / 300 ** clip((self.step - WARMUP - RAMP) / ANNEAL)

    def effective(self):
        def soft(w, t):
            pair = torch.stack([w**2, torch.full_like(w, t**2)])
            return w * torch.softmax(pair / self.tau(t), 0)[0] if t else w

        return [soft(w, t) for w, t in zip(self.weights, self.thresholds, strict=True)]


def running_mean(v, g, mean_square, step):
    share = 3 / (step + 8)
    return torch.where(g == 0, v, (1 - share) * v + share * (g**2 / mean_square + 1e-4))


class ScoredPDP(Magnitude):
    """PDP on (w + d) v^¼. `grads` are those of the effective weights."""

    def __init__(self, sparsity, looks_ahead=True):
        super().__init__(sparsity)
        self.looks_ahead = looks_ahead

    def start(self, weights, optimizer):
        super().start(weights, optimizer)
        self.v = [torch.ones_like(w) for w in weights]
        self.limit = math.inf
        self.d = [torch.zeros_like(w) for w in weights]

    def scores(self):
        return [(w + d) * v**0.25 for w, d, v in zip(self.weights, self.d, self.v, strict=True)]

    def masks(self):
        cooled, t = clip((self.step - WARMUP - RAMP) / ANNEAL), self.thresholds[0]
        if cooled == 1 or not t:
            return [keep.double() for keep in self.keep]
        tau = t**2 / 20**cooled
        return [torch.sigmoid((x**2 - t**2) / tau) for x in self.scores()]

    def effective(self):
        return [w * m for w, m in zip(self.weights, self.masks(), strict=True)]

    @torch.no_grad()
    def before_step(self):
        group, end = self.optimizer.param_groups[0], WARMUP + RAMP + ANNEAL
        mean_square = torch.cat([g.flatten() for g in self.grads]).square().mean()
        unclipped = min(1, self.limit / mean_square.sqrt())
        if self.passed < 0.999:
            self.limit = self.passed * mean_square.sqrt()
        elif unclipped < 1:
            self.limit = math.inf
        for i, (g, m) in enumerate(zip(self.grads, self.masks(), strict=True)):
            if self.step < end - ANNEAL / 2:
                self.v[i] = running_mean(self.v[i], g, mean_square, self.step)
            if self.looks_ahead and self.step < end:
                size = (self.v[i] * mean_square).sqrt() if "betas" in group else 0.1 / unclipped
                horizon = min(0.25 * (RAMP + ANNEAL), end - self.step)
                self.d[i] = (self.d[i] - group["lr"] * (1 - m) * g / size) * (1 - 1 / horizon)


class Movement(Magnitude):
    def start(self, weights, optimizer):
        super().start(weights, optimizer)
        self.movement = [torch.zeros_like(w) for w in weights]

    def before_step(self):
        triples = zip(self.movement, self.grads, self.weights, strict=True)
        self.movement = [0.99 * old - g * w.detach() for old, g, w in triples]

    def update(self):
        self.keep, _ = lowest(self.movement, self.count())


class SRSTE(Magnitude):
    def effective(self):
        pairs = zip(self.weights, self.hard(), strict=True)
        return [w + (hard - w).detach() for w, hard in pairs]

    def before_step(self):
        for w, keep in zip(self.weights, self.keep, strict=True):
            w.grad += 0.01 * w.detach() * ~keep


class PublishedPDP(PDP):
    def tau(self, t):
        return 1e-3

    def update(self):
        if self.step == WARMUP:
            keep, _ = lowest([w.abs() for w in self.weights], self.final)
            self.counts = [int((~k).sum()) for k in keep]
        if self.step >= WARMUP:
            progress = clip((self.step - WARMUP) / RAMP)
            for i, w in enumerate(self.weights):
                [self.keep[i]], self.thresholds[i] = lowest(
                    [w.abs()], round(progress * self.counts[i])
                )


class Feather(Magnitude):
    def __init__(self, sparsity, theta):
        super().__init__(sparsity)
        self.theta = theta

    def shrunk(self, w, t):
        return w.sign() * torch.relu(w.abs() ** 3 - t**3) ** (1 / 3)

    def factor(self, w, t):
        return torch.where(w.abs() > t, torch.ones_like(w), self.theta)

    def hard(self):
        shown = []
        for w, t in zip(self.weights, self.thresholds, strict=True):
            fixed = w.detach()
            shown.append(self.shrunk(fixed, t) + (w - fixed) * self.factor(fixed, t) if t else w)
        return shown


class Rectified(Feather):
    def mask(self, w, t):
        return torch.sigmoid((w**2 - t**2) / (self.theta * t**2))

    def shrunk(self, w, t):
        return torch.relu(2 * self.mask(w, t) - 1) * w

    def factor(self, w, t):
        return (1 + self.mask(w, t)) / 2


class Garrote(Magnitude):
    def hard(self):
        pairs = zip(self.weights, self.thresholds, strict=True)
        return [w * torch.relu(1 - t**2 / w**2) for w, t in pairs]


class PublishedSTR(Magnitude):
    def __init__(self, s_init):
        super().__init__(0)
        self.s_init, self.factor = s_init, 1.0

    def start(self, weights, optimizer):
        super().start(weights, optimizer)
        self.s = [weights[0].new_tensor(self.s_init).requires_grad_() for _ in weights]
        optimizer.add_param_group({"params": self.s})

    def update(self):
        pass

    def hard(self):
        pairs = zip(self.weights, self.s, strict=True)
        return [w.sign() * torch.relu(w.abs() - self.factor * s.sigmoid()) for w, s in pairs]


class STR(PublishedSTR):
    def __init__(self, sparsity):
        super().__init__(-5.0)
        self.sparsity, self.factor = sparsity, 0.0

    def update(self):
        relative = [w.abs() / s.sigmoid() for w, s in zip(self.weights, self.s, strict=True)]
        self.keep, self.factor = lowest(relative, self.count())

    def before_step(self):
        total, kept = sum(s.grad for s in self.s), [int(keep.sum()) for keep in self.keep]
        for s, own in zip(self.s, kept, strict=True):
            s.grad -= total * own / sum(kept)


class STRWithGain(STR):
    def hard(self):
        pairs = zip(self.weights, super().hard(), strict=True)
        return [x + (torch.where(4 * x.abs() < w.abs(), 4 * x, w) - x).detach() for w, x in pairs]


class OptG(Magnitude):
    def __init__(self, sparsity, every, adam=False, start=lambda w: 0):
        super().__init__(sparsity, every)
        self.adam, self.first_score = adam, start

    def start(self, weights, optimizer):
        super().start(weights, optimizer)
        self.scores = [torch.zeros_like(w, requires_grad=True) for w in weights]
        self.score_optimizer = torch.optim.SGD(self.scores, lr=1, momentum=0.9)
        if self.adam:
            self.score_optimizer = torch.optim.Adam(self.scores, eps=1e-12)

    def curve(self, progress):
        return 1 / (1 + math.exp(-12 * (progress - 0.5)))

    def effective(self):
        triples = zip(self.weights, self.keep, self.scores, strict=True)
        return [w * (keep + (score - score.detach())) for w, keep, score in triples]

    def before_step(self):
        rate = self.optimizer.param_groups[0]["lr"] * self.curve((self.step - WARMUP) / RAMP)
        self.score_optimizer.param_groups[0]["lr"] = rate
        self.score_optimizer.step()
        self.score_optimizer.zero_grad()

    def update(self):
        if (self.step % self.every == 0 and self.step < STEPS) or self.step == WARMUP + RAMP:
            now = self.curve(clip((self.step - WARMUP) / RAMP))
            share = (now - self.curve(0)) / (self.curve(1) - self.curve(0))
            pairs = zip(self.weights, self.scores, strict=True)
            scores = [self.first_score(w) + score for w, score in pairs]
            self.keep, _ = lowest(scores, round(share * self.final))


def train(model, method, data, accumulate=1, clip_norm=None, penalty=0.0):
    """Returns the delivered state dict."""
    names = [name for name, p in model.named_parameters() if p.ndim >= 2]
    optimizer = model.configure_optimizers()
    method.start([model.get_parameter(name) for name in names], optimizer)
    batches = iter(list(data) * STEPS)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        method.grads = [0] * len(names)
        for _ in range(accumulate):
            inputs, labels = next(batches)
            effective = {name: 1 * w for name, w in zip(names, method.effective(), strict=True)}
            for shown in effective.values():
                shown.retain_grad()
            loss = cross_entropy(functional_call(model, effective, inputs), labels)
            loss = loss + penalty * sum(w.square().sum() for w in effective.values())
            (loss / accumulate).backward()
            pairs = zip(method.grads, effective.values(), strict=True)
            method.grads = [total + shown.grad for total, shown in pairs]
        method.passed = 1
        if clip_norm:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            method.passed = min(1, clip_norm / (norm + 1e-6))
        method.before_step()
        optimizer.step()
        method.step = step
        method.update()
    return model.state_dict() | {n: w.detach() for n, w in zip(names, method.hard(), strict=True)}
