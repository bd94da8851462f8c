"""Plain PyTorch loops, tuned as its guides advise. Each yields after every step, for ever."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler


def photos(folder: Path, side: int, batch: int, workers: int, device: torch.device) -> Iterator:
    """Augmented batches, which are normalised on the device."""
    from torchvision import datasets, transforms

    resize = transforms.Resize((side * 8 // 7,) * 2)
    augment = [transforms.RandomCrop(side), transforms.RandomHorizontalFlip()]
    files = datasets.ImageFolder(
        folder, transforms.Compose([resize, *augment, transforms.PILToTensor()])
    )
    endless = RandomSampler(files, replacement=True, num_samples=10**9)
    pinned = device.type == "cuda"
    for images, labels in DataLoader(
        files, batch, sampler=endless, num_workers=workers, pin_memory=pinned
    ):
        pixels = (images.to(device, non_blocking=True) - 127.5) / 64
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        yield pixels, labels.to(device, non_blocking=True)


def train(
    model: nn.Module, forward: Callable, batches: Iterator, dtype: torch.dtype
) -> Iterator[None]:
    device = next(model.parameters()).device
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    for inputs, labels in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = forward(inputs)
        scaler.scale(nn.functional.cross_entropy(logits.float(), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        yield


def resnet(name: str, device: torch.device) -> nn.Module:
    import torchvision

    model = torchvision.models.get_model(name, num_classes=2)
    return model.to(device, memory_format=torch.channels_last)


def embed(model: nn.Module, batches: Iterator, dtype: torch.dtype) -> Iterator[Tensor]:
    model.eval().fc = nn.Identity()
    for images, _ in batches:
        enabled = dtype != torch.float32
        with torch.inference_mode(), torch.autocast(images.device.type, dtype, enabled=enabled):
            features = model(images).float().to("cpu", non_blocking=True)
        yield features


def train_bert(
    folder: str, texts: list[str], batch: int, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    import transformers

    config = transformers.BertConfig.from_pretrained(folder)
    model = transformers.BertForSequenceClassification(config).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def collate(rows: list[int]) -> tuple[dict[str, Tensor], Tensor]:
        tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        return dict(tokens), torch.tensor(rows) % 2

    def batches() -> Iterator:
        endless = RandomSampler(texts, replacement=True, num_samples=10**9)
        options = {"collate_fn": collate, "num_workers": 1, "pin_memory": device.type == "cuda"}
        for tokens, labels in DataLoader(range(len(texts)), batch, sampler=endless, **options):
            sent = {name: ids.to(device, non_blocking=True) for name, ids in tokens.items()}
            yield sent, labels.to(device, non_blocking=True)

    return train(model, lambda tokens: model(**tokens).logits, batches(), dtype)


def train_head(features: Tensor, batch: int) -> Iterator[None]:
    """One linear head, on features that are on the device already."""
    model = nn.Linear(features.shape[1], 2, device=features.device)

    def batches() -> Iterator:
        while True:
            rows = torch.randint(len(features), (batch,), device=features.device)
            yield features[rows], rows % 2

    return train(model, model, batches(), torch.float32)
