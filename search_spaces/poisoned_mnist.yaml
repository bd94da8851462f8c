# AIL beside ERM, WRM and DGBR, each refitting a clean network's last layer on poisoned rows.
data: poisoned_mnist
prepare: {poison_share: 0.4}
model: {name: linear}
methods:
  erm: {}
  erm_mlp: {method: erm, model: &hidden {name: mlp, width: 32}}
  wrm: {}
  dgbr: {model: *hidden}  # It needs a hidden layer for its code.
  ail:
    vae_steps: 300
    adversary_steps: 150
  # Our variant, which here learns from the largest cluster of each class alone.
  ail_largest:
    method: ail_balanced
    balance: -12
    adversarial: false
    lambda: 0
    label_noise: 0
    probe_decay: 0.1
    vae_steps: 300
optimizer:
  name: adam
  lr: {loguniform: [1e-3, 3e-2], default: 1e-2}
  weight_decay: {loguniform: [1e-4, 0.3], default: 1e-2}
  schedule: linear
training: {steps: 400, batch_size: 256, evaluations: 10}
search: {trials: 8, select: accuracy, seeds: 3, prune: false}
