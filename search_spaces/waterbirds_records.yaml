# Our best on Waterbirds: linear heads on the foreground that DINOv2-large sees.
# For a search that reads no attribute at all, set search.select=expected_inferred_groups,
# and leave out the studies that are given the true groups.
data: waterbirds
embed: {backbone: facebook/dinov2-large, focus: tokens, precision: int8}
model: {name: linear}
methods:
  erm: {}
  ermrs_yz: {}
  group_dro: {}
  logit_adjustment: {}
  dfr:
    c: {loguniform: [1e-4, 1], default: 0.01}
    penalty: l2
    optimizer: {lr: 1e-3, weight_decay: 0}  # On frozen features it takes no steps.
    search: {trials: 8}
  ermrs_yz_inferred: {method: ermrs_yz, groups: weak_view}
  group_dro_inferred: {method: group_dro, groups: weak_view}
  logit_adjustment_inferred: {method: logit_adjustment, groups: weak_view}
optimizer:
  name: sgd
  lr: {loguniform: [3e-4, 1e-2], default: 1e-3}
  weight_decay: {loguniform: [3e-2, 10], default: 1}
training: {steps: 1000, batch_size: 128}
search: {trials: 32, select: expected_worst_group, seeds: 3, average: 4}
