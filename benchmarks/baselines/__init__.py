"""Short programs in plain PyTorch and stock Ray, doing the same work as ray-ood."""
