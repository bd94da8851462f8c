# Heads on frozen DINOv2-small features of PACS, with each domain held out in turn.
data: pacs
embed: {backbone: facebook/dinov2-small}
folds: {by: environment}
model: {name: linear}
methods:
  erm: {}
  group_dro: {adjustment: 0}
  mixup: {}
  fishr: {}
  swad:
    optimizer: {schedule: constant}
    training: {evaluations: 20}
  coral:
    model: {name: mlp, width: 64}
  dann:
    model: {name: mlp, width: 64}
    lambda: {loguniform: [0.01, 1], default: 0.1}
optimizer:
  name: sgd
  lr: {loguniform: [3e-3, 3e-2], default: 1e-2}
  weight_decay: {loguniform: [1e-2, 1], default: 0.1}
  schedule: cosine
training: {steps: 300, batch_size: 128, evaluations: 3}
search: {trials: 8, select: accuracy, seeds: 3, finalists: 1, prune: false}
