# AIL and its rivals on Punctuated SST-2: linear heads on frozen MiniLM features.
data: punctuated_sst2
prepare: {train_rows: 20000}  # null: all 62,349, which take three times as long to embed
embed: {backbone: sentence-transformers/all-MiniLM-L6-v2}
model: {name: linear, view: mean_token}
methods:
  erm: {}
  wrm: {}
  dgbr: {model: {name: mlp, width: 32}}  # It needs a hidden layer for its code.
  ail:
    lambda: {loguniform: [0.3, 10], default: 3}
    clusters: {int: [2, 9]}
    beta: {choice: [0, 0.001, 0.002, 0.003]}
    view: null  # The head reads mean_token already.
    warmup: 1
    vae_steps: 300
  # It must tell e = 0.1 from e = 0.2, which takes large batches.
  irm:
    lambda: {loguniform: [30, 1e4], default: 500}
    anneal: 0.3
    l2: {loguniform: [1e-3, 1], default: 0.03}
    optimizer: {weight_decay: 0}
    training: {batch_size: 5000}
optimizer:
  name: adam
  lr: {loguniform: [1e-3, 1e-2], default: 3e-3}
  weight_decay: {loguniform: [0.03, 1], default: 0.2}
  schedule: linear
training: {steps: 300, batch_size: 1024, evaluations: 10}
search: {trials: 12, select: worst_environment, seeds: 3}
