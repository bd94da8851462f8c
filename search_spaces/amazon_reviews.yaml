# Linear heads on frozen MiniLM features of Amazon reviews, with each domain held out in turn.
data: amazon_reviews
embed: {backbone: sentence-transformers/all-MiniLM-L6-v2, max_tokens: 128}
folds: {by: environment}
model: {name: linear, view: mean_token}
methods:
  erm: {}
  logistic:
    c: {choice: [1e-4, 1e-3, 1e-2, 0.1, 1]}
    optimizer: {lr: 1e-3, weight_decay: 0}  # On frozen features it takes no steps.
  mixup: {}
  fishr: {}
  swad:
    optimizer: {schedule: constant}
    training: {evaluations: 20}
optimizer:
  name: sgd
  lr: {loguniform: [3e-3, 3e-2], default: 1e-2}
  weight_decay: {loguniform: [1e-2, 1], default: 0.1}
  schedule: cosine
training: {steps: 300, batch_size: 256, evaluations: 3}
search: {trials: 8, select: accuracy, seeds: 3, finalists: 1, prune: false}
