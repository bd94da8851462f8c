# Linear heads on frozen features. Name them with data=FOLDER, a folder that `ray-ood embed` wrote.
model: {name: linear, view: {grid: [class_token, foreground]}}
methods:
  erm: {}
  ermrs_y: {}
  rcsv_u: &published {method: rcsv_u}
  rcsv_u_literal: {<<: *published, absent_groups: zero}
  rcsv_u_quantile: &tails {<<: *published, quantile: 0.1, rho: 1}
  rcsv_u_balanced: {<<: *published, class_weights: uniform}
  rcsv_u_balanced_quantile: {<<: *tails, class_weights: uniform}
  rcsv_u_centroids_own_view: &centroids
    method: rcsv_u
    tails: centroids
    quantile: 0.05
    risk_sampler: class_balanced
    class_weights: uniform
  rcsv_u_centroids: {<<: *centroids, view: background}
  rcsv_u_centroids_no_penalty: {<<: *centroids, view: background, lambda: 0, rho: 1, gamma: 1}
optimizer:
  name: sgd
  lr: {loguniform: [1e-4, 1e-2]}
  weight_decay: {loguniform: [3e-3, 10]}
training: {steps: 600, batch_size: 128, evaluations: 10}
search: {trials: 24, select: worst_group}
