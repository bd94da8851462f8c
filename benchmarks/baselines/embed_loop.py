"""A float32 DataLoader loop: `python -m benchmarks.baselines.embed_loop BACKBONE FOLDER OUT`."""

import sys

import torch
from torchvision import datasets, transforms
from transformers import AutoModel

if __name__ == "__main__":
    backbone, folder, out = sys.argv[1:]
    model = AutoModel.from_pretrained(backbone).eval()
    transform = transforms.Compose(
        [
            transforms.Resize((256, 256)),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(folder, transform), batch_size=32, num_workers=2
    )
    with torch.inference_mode():
        torch.save(torch.cat([model(images).pooler_output for images, _ in loader]), out)
