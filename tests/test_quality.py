"""PDP against its plainest rivals, each with the same training. The rivals are the controls."""

import copy
from functools import cache

import torch
import transformers as hf

from pdp_lightning import PDP, Pruner, compress
from pdp_lightning.baselines import Magnitude, Random, SparseGPT

# Each token is mostly a function of the two before it.
RULE = torch.randint(12, (12, 12), generator=torch.Generator().manual_seed(0))


def text(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(12, (rows, 12), generator=generator)
    for place in range(2, 12):
        follows = torch.rand(rows, generator=generator) < 0.9
        tokens[follows, place] = RULE[tokens[follows, place - 2], tokens[follows, place - 1]]
    return tokens


def trained(model, method=None, steps=150):
    optimizer = torch.optim.AdamW(model.parameters(), 0.005, fused=True)
    pruner = method and Pruner(model, optimizer, method, steps)
    for tokens in text(32 * steps, 1).split(32):
        if pruner:
            pruner.before_forward()
        model(tokens, labels=tokens).loss.backward()
        if pruner:
            pruner.before_step()
        optimizer.step()
        optimizer.zero_grad()
        if pruner:
            pruner.after_step()
    return model


@cache
def dense():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=12, num_hidden_layers=2, **sizes)
    return trained(hf.LlamaForCausalLM(config), steps=300)


@torch.no_grad()
def excess_loss(model):
    tokens = text(500, 2)
    return (model(tokens, labels=tokens).loss - dense()(tokens, labels=tokens).loss).item()


def test_in_training_pdp_beats_the_papers_score_magnitude_and_chance():
    methods = PDP(0.9), PDP(0.9, score="magnitude"), Magnitude(0.9), Random(0.9)
    ours, *rivals = (excess_loss(trained(copy.deepcopy(dense()), x)) for x in methods)
    assert max(ours, 0) < 0.85 * min(rivals)


def test_a_compressed_language_model_is_better_than_after_one_stroke():
    def loss(method, **options):
        batches = text(1024, 3).split(32)
        return excess_loss(compress(dense(), batches, method, progress=False, **options))

    rivals = loss(PDP(0.7), steps=0), loss(SparseGPT(0.7))
    assert max(loss(PDP(0.7), steps=48), 0) < 0.7 * min(rivals)
