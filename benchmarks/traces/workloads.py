"""The jobs that the traces in this folder were recorded from.

Each function runs one whole job on the GPU: a public architecture with random weights. They need
transformers, and resnet50_train needs torchvision.
"""

import random

import torch
import transformers as hf

DEVICE = "cuda"


def build(model_class, config, dtype=torch.float32):
    with torch.device(DEVICE):
        return model_class(config).to(dtype)


def tokens(batch, length, vocabulary=30000):
    return torch.randint(3, vocabulary, (batch, length), device=DEVICE)


def train(model, losses, steps):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    model.train()
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = losses()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_language_model(model, batch, shortest, longest, steps):
    lengths = random.Random(0)

    def loss():
        ids = tokens(batch, lengths.randint(shortest, longest))
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    train(model, loss, steps)


def llama(layers):
    config = hf.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=32000,
    )
    return build(hf.LlamaForCausalLM, config, torch.bfloat16)


def resnet50_train():
    """Fixed shapes: the easy case."""
    import torchvision

    model = torchvision.models.resnet50().to(DEVICE)
    labels = torch.randint(0, 1000, (128,), device=DEVICE)

    def images():
        return torch.randn(128, 3, 224, 224, device=DEVICE)

    train(model, lambda: torch.nn.functional.cross_entropy(model(images()), labels), 8)


def gpt2_varlen_train():
    """Every batch has another sequence length."""
    train_language_model(build(hf.GPT2LMHeadModel, hf.GPT2Config()), 8, 64, 1024, 30)


def llama_checkpointed_train():
    """Varying lengths with activation recomputation."""
    model = llama(16)
    model.gradient_checkpointing_enable()
    train_language_model(model, 8, 256, 2048, 12)


def mixtral_train():
    """Mixture of experts: sizes depend on the routing."""
    config = hf.MixtralConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_local_experts=8,
    )
    config._experts_implementation = "eager"
    train_language_model(build(hf.MixtralForCausalLM, config, torch.bfloat16), 8, 256, 1536, 12)


def llama_generate():
    """Decoding: the key-value cache grows by one token a step."""
    model, shapes = llama(8).eval(), random.Random(0)
    for _ in range(4):
        ids = tokens(shapes.choice([16, 32, 64]), shapes.randint(200, 1000))
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=48,
            max_new_tokens=48,
            do_sample=False,
            pad_token_id=0,
        )


def long_varlen_train():
    train_language_model(llama(8), 8, 256, 2048, 290)


def long_filling_train():
    """Its longest batches take nearly all of the device."""
    batch = int(torch.cuda.mem_get_info()[1] * 0.9 / 1.5e9)
    train_language_model(build(hf.GPT2LMHeadModel, hf.GPT2Config()), batch, 512, 1024, 50)
