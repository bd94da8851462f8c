# Linear heads on frozen DINOv2-small features of Waterbirds.
data: waterbirds
embed: {backbone: facebook/dinov2-small}
model: {name: linear}
methods:
  erm: {}
  ermrs_y: {}
  ermrs_yz: {}
  rcsv:
    lambda: {loguniform: [0.1, 30], default: 1}
  rcsv_u: {}
  ail:
    sampler: {choice: [uniform, class_balanced]}
    vae_steps: 300
    adversary_steps: 150
    adversary_batch_size: 256
    training: {steps: 600}  # Each trial also trains its own adversary, so they are kept short.
optimizer:
  name: sgd
  lr: {loguniform: [3e-5, 1e-2], default: 3e-4}
  weight_decay: {loguniform: [1e-3, 10], default: 1}
training: {steps: 1500, batch_size: 128}
search: {trials: 128, select: worst_group, seeds: 3}
