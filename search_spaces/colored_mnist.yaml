# AIL on Colored MNIST beside its paper's rivals, of which IRM and V-REx are given environments.
data: colored_mnist
prepare: {label_noise: 0.25}
model: {name: mlp, width: 64, depth: 2}
methods:
  erm: {}
  wrm: &costly {training: {batch_size: 256}}
  dgbr: *costly
  jigsaw: {}
  ail:
    lambda: {loguniform: [0.1, 10]}
    clusters: {int: [2, 9]}
    beta: {choice: [0, 0.001, 0.002, 0.003]}
    adversary_steps: 150
  # Our variant. Its settings were fixed on validation, and its last step is taken.
  ail_balanced:
    lambda: 0.3
    balance: 1
    label_noise: 0.2
    feature_noise: 0.2
    probe_decay: 0.1
    adversary_steps: 150
    model: {width: 128}
    optimizer: {name: adamw, lr: 5e-3, weight_decay: 0.3}
    training: {steps: 1500, batch_size: 512, evaluations: 1}
  # These two must tell e = 0.1 from e = 0.2, which takes large batches and a long first stage.
  irm: &given
    lambda: {loguniform: [250, 1000], default: 500}
    anneal: 0.7
    l2: {loguniform: [1e-4, 5e-4], default: 2e-4}
    optimizer: {lr: {loguniform: [1.5e-3, 3e-3], default: 2e-3}, weight_decay: 0}
    training: {batch_size: 5000}
  vrex:
    <<: *given
    lambda: {loguniform: [700, 5000], default: 1500}
    l2: {loguniform: [2e-4, 1e-3], default: 5e-4}
optimizer:
  name: adam
  lr: {loguniform: [2e-3, 1e-2], default: 5e-3}
  weight_decay: {loguniform: [3e-4, 3e-3], default: 1e-3}
  schedule: linear
training: {steps: 500, batch_size: 1024, evaluations: 15}
search: {trials: 16, select: worst_environment, seeds: 3}
