"""A float32 DataLoader loop: `python -m benchmarks.baselines.embed_loop FOLDER OUT`."""

import sys

import timm
import torch
from torchvision import datasets, transforms

if __name__ == "__main__":
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = transforms.Compose(
        [
            transforms.Resize((256, 256)),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(sys.argv[1], transform), batch_size=32, num_workers=2
    )
    with torch.inference_mode():
        torch.save(torch.cat([model(images) for images, _ in loader]), sys.argv[2])
