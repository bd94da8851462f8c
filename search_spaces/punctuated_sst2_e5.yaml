# AIL, its ablation and our variant on Punctuated SST-2: linear heads on frozen E5 features.
data: punctuated_sst2
prepare: {train_rows: 20000}
embed: {backbone: intfloat/e5-small-v2}
model: {name: linear, view: mean_token}
methods:
  erm: {}
  # The settings that won in `punctuated_sst2`.
  ail: &ail
    lambda: 3
    clusters: 2
    beta: 0
    warmup: 1
    vae_steps: 300
    optimizer: {lr: 3e-3, weight_decay: 0.2}
  ail_no_adversary: {<<: *ail, method: ail, adversarial: false}
  ail_balanced:
    lambda: {loguniform: [0.3, 3], default: 1}
    balance: {uniform: [0.9, 1.15]}
    label_noise: 0.2
    probe_decay: 0.03
    vae_steps: 300
    adversary_steps: 150
    optimizer: {weight_decay: {loguniform: [0.2, 1], default: 0.6}}
optimizer:
  name: adam
  lr: {loguniform: [1e-3, 1e-2], default: 3e-3}
  weight_decay: {loguniform: [0.03, 1], default: 0.2}
  schedule: linear
training: {steps: 300, batch_size: 1024, evaluations: 10}
search: {trials: 12, select: worst_environment, seeds: 3}
