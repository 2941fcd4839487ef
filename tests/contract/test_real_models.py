"""Architectures from elsewhere, at small sizes. Expected counts follow from their shapes."""

import lightning as L
import pytest
import torch
from lightning.pytorch import demos
from lightning.pytorch.demos.lstm import SimpleLSTM
from torch import nn

from pdp_lightning import PDPCallback
from tests.support.training import assert_same, fit, zeros

TOKENS = torch.randint(1, 50, (4, 8), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Wrapped(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss, self.losses = net, loss, []

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := self.loss(self.net, batch)).item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.003)


def prune(method, net, loss, batch, accelerator):
    model = Wrapped(net, loss)
    data = torch.utils.data.DataLoader([batch] * 20, batch_size=None)
    fit(method(0.75), model=model, data=data, max_epochs=1, accelerator=accelerator)
    return model


def gpt2(hf):
    config = hf.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = None
    return hf.GPT2LMHeadModel(config), {"input_ids": TOKENS, "labels": TOKENS}, 2 * 12 * 16 * 16


def bert(hf):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50, "pad_token_id": None}
    config = hf.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    batch = {"input_ids": TOKENS, "labels": TOKENS[:, 0] % 2}
    return hf.BertForSequenceClassification(config), batch, (2 * 8 + 1) * 16 * 16 + 2 * 16


def resnet(hf):
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    count = 8 * 3 * 49 + 9 * (2 * 8 * 8 + 8 * 16 + 16 * 16) + 8 * 16 + 2 * 16
    batch = {"pixel_values": IMAGES, "labels": TOKENS[:, 0] % 2}
    return hf.ResNetForImageClassification(config), batch, count


@pytest.mark.parametrize("build", [gpt2, bert, resnet])
def test_hugging_face(build, accelerator, tmp_path):
    import transformers

    torch.manual_seed(0)
    net, batch, prunable = build(transformers)
    prune(PDPCallback, net.train(), lambda net, batch: net(**batch).loss, batch, accelerator)
    net.save_pretrained(tmp_path)
    loaded = type(net).from_pretrained(tmp_path)
    assert_same(loaded, net)
    assert zeros(loaded) == round(0.75 * prunable)


def test_lightnings_transformer(accelerator):
    def loss(net, tokens):
        return nn.functional.nll_loss(net(tokens, tokens), tokens.flatten())

    torch.manual_seed(0)
    net = demos.Transformer(vocab_size=50, ninp=16, nhead=2, nhid=16, nlayers=1, dropout=0)
    model = prune(PDPCallback, net, loss, TOKENS, accelerator)
    assert zeros(net) == 0.75 * ((6 + 10) * 16 * 16 + 50 * 16)
    assert model.losses[-1] < model.losses[0]
    # Without gradients, attention takes its fused path, which reads the parameters directly.
    inputs, encoder = torch.randn(4, 8, 16), net.transformer.encoder.eval()
    slow = encoder(inputs)
    with torch.inference_mode():
        assert_same(encoder(inputs), slow, 1e-5)


def test_lightnings_lstm(accelerator):
    def loss(net, tokens):
        hidden = net.init_hidden(len(tokens))
        return nn.functional.nll_loss(net(tokens, hidden)[0], tokens.flatten())

    torch.manual_seed(0)
    net = SimpleLSTM(vocab_size=50, ninp=16, nhid=16, nlayers=2, dropout=0)
    model = prune(PDPCallback, net, loss, TOKENS, accelerator)
    assert zeros(net) == 0.75 * (2 * 8 * 16 * 16 + 50 * 16)
    assert model.losses[-1] < model.losses[0]


def test_gru_and_transposed_convolution(accelerator):
    def loss(net, images):
        return net["gru"](net["up"](images[..., :3, :3]).flatten(2))[0].square().mean()

    torch.manual_seed(0)
    net = nn.ModuleDict({"up": nn.ConvTranspose2d(3, 4, 2), "gru": nn.GRU(16, 8)})
    model = prune(PDPCallback, net, loss, IMAGES, accelerator)
    assert zeros(net) == 0.75 * (3 * 4 * 4 + 3 * 8 * (16 + 8))
    assert model.losses[-1] < model.losses[0]
