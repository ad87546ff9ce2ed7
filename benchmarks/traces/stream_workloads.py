"""Jobs that use several streams. Like those in workloads.py, each runs whole on the GPU."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
import workloads
from workloads import DEVICE, tokens, train


def llama(layers):
    """Built in bfloat16, as a checkpoint is loaded. Converting it would set the job's peak."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        return workloads.llama(layers)
    finally:
        torch.set_default_dtype(torch.float32)


def serve_on_two_streams():
    """Two threads answer requests of varying sizes with one model."""
    model = llama(8).eval()
    torch.cuda.synchronize()

    @torch.no_grad()
    def serve(seed):
        shapes = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(40):
                ids = tokens(shapes.randint(1, 16), shapes.randint(16, 1500))
                model(ids).logits[:, -1].argmax(-1).cpu()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(serve, range(2)))


def _load_ahead(layers, stores, streams, release):
    """While each layer runs, copies the next one's weights from its store, on the next stream."""
    arriving = {}

    def load(index):
        stream = streams[index % len(streams)]
        with torch.cuda.stream(stream):
            weights = [each.to(DEVICE, non_blocking=True, copy=True) for each in stores[index]]
            arriving[index] = weights, stream

    def before(layer, _):
        index = layers.index(layer)
        if index not in arriving:
            load(index)
        weights, stream = arriving.pop(index)
        torch.cuda.current_stream().wait_stream(stream)
        for parameter, weight in zip(layer.parameters(), weights, strict=True):
            parameter.data = weight
        load((index + 1) % len(layers))

    def after(layer, *_):
        release(layer, streams[layers.index(layer) % len(streams)])
        unload(layer)

    def unload(layer):
        for parameter in layer.parameters():
            parameter.data = parameter.new_empty(0)

    for layer in layers:
        unload(layer)
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)


@torch.no_grad()
def _answer_prompts(model, count):
    shapes = random.Random(0)
    for _ in range(count):
        model(tokens(8, shapes.randint(256, 2048)), use_cache=False).logits[:, -1].argmax(-1).cpu()


def _record_on_this_stream(layer, _):
    for parameter in layer.parameters():
        parameter.data.record_stream(torch.cuda.current_stream())


def prefetch_layers():
    """The layers' weights live on the host, and arrive on ten streams in turn."""
    model = llama(16).eval()
    layers = list(model.model.layers)
    store = [each.detach().cpu().pin_memory() for each in layers[0].parameters()]
    streams = [torch.cuda.Stream() for _ in range(10)]
    _load_ahead(layers, [store] * len(layers), streams, _record_on_this_stream)
    _answer_prompts(model, 12)


def gather_layers():
    """As in FSDP, one stream makes each layer's whole weights, and waits before it reuses them."""
    model = llama(16).eval()
    layers = list(model.model.layers)
    stores = [[each.detach() for each in layer.parameters()] for layer in layers]
    torch.cuda.synchronize()

    def wait_for_this_stream(_, stream):
        stream.wait_stream(torch.cuda.current_stream())

    _load_ahead(layers, stores, [torch.cuda.Stream()], wait_for_this_stream)
    _answer_prompts(model, 12)


def copy_batches():
    """A copy stream brings each batch of images, and record_stream keeps it for the step."""
    import torchvision

    model, sizes = torchvision.models.resnet50().to(DEVICE), random.Random(0)
    images, copier = torch.ones(128, 3, 224, 224, pin_memory=True), torch.cuda.Stream()

    def loss():
        with torch.cuda.stream(copier):
            batch = images[: sizes.choice([64, 128])].to(DEVICE, non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        batch.record_stream(torch.cuda.current_stream())
        return model(batch).float().square().mean()

    train(model, loss, 16)
