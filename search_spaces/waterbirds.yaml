# A ResNet-50 fine-tuned on Waterbirds, on GPUs. Each default is the RCSV paper's value.
data: waterbirds
model: {name: timm/resnet50.a1_in1k}  # torchvision/resnet50.IMAGENET1K_V1 has the older weights
methods:
  erm: {}
  rcsv:
    # Read literally, the paper's lambda and rho are 0.36 and 2.5e-5 here (docs/methods.md).
    lambda: {loguniform: [0.01, 10], default: 0.1}
    rho: {loguniform: [1e-5, 1], default: 1e-4}
    gamma: {uniform: [0.5, 1], default: 0.9}
  ail:
    sampler: {choice: [uniform, class_balanced]}
    warmup: 0.005  # Short: a model that fits every row leaves the adversary no errors.
optimizer:
  name: adam
  lr: {loguniform: [3e-6, 3e-4], default: 1e-5}
  weight_decay: {loguniform: [1e-5, 0.1], default: 1e-4}
training: {epochs: 300, batch_size: 64, evaluations: 150}
search: {trials: 16, select: worst_group, seeds: 3}
resources: {workers: 2}  # Two GPUs a trial: those of one node, wherever a node has two.
