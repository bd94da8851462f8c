# AIL beside ERM on Punctuated SST-2: linear heads on frozen MiniLM features.
data: punctuated_sst2
prepare: {train_rows: 20000}  # null: all 62,349, which take three times as long to embed
embed: {backbone: sentence-transformers/all-MiniLM-L6-v2}
model: {name: linear, view: mean_token}
methods:
  erm: {}
  ail:
    lambda: {loguniform: [0.3, 10], default: 3}
    clusters: {int: [2, 9]}
    beta: {choice: [0, 0.001, 0.002, 0.003]}
    warmup: 1
    vae_steps: 300
optimizer:
  name: adam
  lr: {loguniform: [1e-3, 1e-2], default: 3e-3}
  weight_decay: {loguniform: [0.03, 1], default: 0.2}
  schedule: linear
training: {steps: 300, batch_size: 1024, evaluations: 10}
search: {trials: 12, select: worst_environment, seeds: 3}
