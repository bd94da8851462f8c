# Our best on Waterbirds: linear heads on the foreground that DINOv2-large sees.
# For a search that reads no attribute at all, set search.select=expected_inferred_groups,
# and leave out the studies that are given the true groups.
data: waterbirds
embed: {backbone: facebook/dinov2-large, focus: tokens, precision: int8}
model: {name: linear}
methods:
  erm:
    optimizer: {weight_decay: {loguniform: [1e-3, 1], default: 0.01}}
  ermrs_yz: {}
  group_dro: {}
  logit_adjustment: {}
  dfr:
    c: 0.01
    penalty: l2
    optimizer: {lr: 1e-3, weight_decay: 0}  # On frozen features it takes no steps.
  ermrs_yz_inferred: {method: ermrs_yz, groups: weak_view}
  group_dro_inferred: {method: group_dro, groups: weak_view}
  logit_adjustment_inferred: {method: logit_adjustment, groups: weak_view}
  rcsv:
    lambda: {loguniform: [0.3, 10], default: 3}
    rho: {loguniform: [1e-3, 1], default: 0.01}
    optimizer: {weight_decay: {loguniform: [0.1, 3], default: 1}}
  rcsv_balanced:
    method: rcsv
    risk_sampler: group_balanced
    lambda: {loguniform: [0.03, 1], default: 0.3}
    rho: {loguniform: [1e-3, 1], default: 0.1}
    optimizer: {weight_decay: {loguniform: [0.1, 2], default: 0.3}}
  rcsv_u:
    lambda: {loguniform: [0.05, 3], default: 0.3}
    optimizer: {weight_decay: {loguniform: [3e-3, 1], default: 0.03}}
  rcsv_u_centroids:
    method: rcsv_u
    tails: centroids
    view: background
    quantile: 0.05
    risk_sampler: class_balanced
    class_weights: uniform
    lambda: {loguniform: [0.05, 1.5], default: 0.5}
    rho: {loguniform: [0.01, 1], default: 0.3}
    optimizer: {weight_decay: {loguniform: [0.05, 2], default: 0.3}}
  ail:
    lambda: {loguniform: [0.3, 3], default: 1}
    clusters: 2
    beta: 0
    sampler: class_balanced
    vae_steps: 300
    adversary_steps: 150
    adversary_batch_size: 256
    optimizer:
      lr: {loguniform: [5e-4, 3e-3], default: 1e-3}
      weight_decay: {loguniform: [0.1, 2], default: 1}
    training: {steps: 300, batch_size: 256, evaluations: 10}
    search: {trials: 4}
  ail_balanced:
    lambda: {loguniform: [0.01, 1], default: 0.1}
    balance: {uniform: [1, 1.6], default: 1.3}
    label_noise: 0
    probe_decay: {choice: [0.3, 1], default: 1}
    vae_steps: 300
    adversary_steps: 150
    optimizer:
      lr: {loguniform: [5e-4, 5e-3], default: 1e-3}
      weight_decay: {loguniform: [0.03, 1], default: 0.1}
optimizer:
  name: sgd
  lr: {loguniform: [3e-4, 1e-2], default: 1e-3}
  weight_decay: {loguniform: [3e-2, 10], default: 1}
training: {steps: 600, batch_size: 128, evaluations: 10}
search: {trials: 32, select: expected_worst_group, seeds: 3, average: 4, finalists: 1}
