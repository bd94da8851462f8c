# The later methods on frozen features of whole Waterbirds images, with true and inferred groups.
# For a search that reads no attribute at all, set search.select=expected_inferred_groups,
# and leave out the studies that are given the true groups.
data: waterbirds
embed: {backbone: facebook/dinov2-small}
model: {name: linear}
methods:
  erm: {}
  ermrs_yz: {}
  group_dro: {}
  logit_adjustment: {}
  dfr:
    c: {loguniform: [1e-3, 10], default: 0.3}
    penalty: {choice: [l1, l2]}
    optimizer: {lr: 1e-3, weight_decay: 0}  # On frozen features it takes no steps.
  jtt: {}
  afr: {}
  xrm: {}
  ermrs_yz_inferred: {method: ermrs_yz, groups: weak_view}
  logit_adjustment_inferred: {method: logit_adjustment, groups: weak_view}
  rcsv_inferred:
    method: rcsv
    groups: weak_view
    lambda: {loguniform: [0.1, 30], default: 1}
    risk_sampler: group_balanced
optimizer:
  name: sgd
  lr: {loguniform: [3e-4, 1e-2], default: 1e-3}
  weight_decay: {loguniform: [3e-3, 10], default: 1}
training: {steps: 1500, batch_size: 128}
search: {trials: 32, select: expected_worst_group, seeds: 3, average: 4}
