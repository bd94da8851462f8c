# Heads on frozen DINOv2-small features of PACS, with each domain held out in turn.
data: pacs
embed: {backbone: facebook/dinov2-small}
folds: {by: environment}
model: {name: linear, standardize: false}
methods:
  erm: {}
  group_dro: {adjustment: 0}
  mixup: {}
  fishr:
    lambda: {loguniform: [1, 1000], default: 30}
  swad:
    optimizer: {schedule: constant}
    training: {evaluations: 15}
  coral:
    model: {name: mlp, width: 64}
    optimizer: {weight_decay: {loguniform: [3e-3, 0.1], default: 0.03}}
  dann:
    lambda: {loguniform: [0.01, 1], default: 0.1}
    model: {name: mlp, width: 64}
    optimizer: {weight_decay: {loguniform: [3e-3, 0.1], default: 0.03}}
optimizer:
  name: sgd
  lr: {loguniform: [3e-3, 5e-2], default: 2e-2}
  weight_decay: {loguniform: [3e-2, 1], default: 0.2}
  schedule: cosine
training: {steps: 300, batch_size: 128, evaluations: 3}
search: {trials: 8, select: accuracy, seeds: 3, finalists: 1, prune: false}
