# Heads on frozen DINOv2-small features of PACS, with each domain held out in turn.
data: pacs
embed: {backbone: facebook/dinov2-small}
folds: {by: environment}
model: {name: linear, view: class_token+mean_patch}
methods:
  erm: {}
  mixup: {}
  fishr:
    lambda: {loguniform: [10, 1e4], default: 100}
  swad:
    optimizer: {schedule: constant}
    training: {evaluations: 15}
  coral:
    model: {name: mlp, width: 32}
  dann:
    lambda: {loguniform: [0.01, 1], default: 0.1}
    model: {name: mlp, width: 32}
optimizer:
  name: sgd
  lr: {loguniform: [2e-2, 0.15], default: 0.07}
  weight_decay: {loguniform: [3e-3, 5e-2], default: 1e-2}
  schedule: cosine
training: {steps: 300, batch_size: 128, evaluations: 3}
search: {trials: 8, select: accuracy, seeds: 3, finalists: 1, prune: false}
