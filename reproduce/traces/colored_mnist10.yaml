# Short runs at the settings that won in `colored_mnist10_small`. Its classes are balanced already.
data: colored_mnist10
prepare: {alpha: 0.99, side: 14}
model: {name: cnn, width: 12}
methods:
  erm: {}
  rcsv_u: &published {method: rcsv_u, lambda: 0.2, rho: 0.01, gamma: 1}
  rcsv_u_quantile: {<<: *published, quantile: 0.3}
  rcsv_u_literal: {<<: *published, lambda: 0.045, gamma: 0.9, absent_groups: zero}
  rcsv_u_centroids:
    method: rcsv_u
    tails: centroids
    quantile: 0.01
    risk_sampler: class_balanced
    lambda: 1
    rho: 0.3
    gamma: 1
    training: {batch_size: 32}
optimizer: {name: adam, lr: 4e-3, weight_decay: 1e-4, schedule: cosine}
training: {steps: 600, batch_size: 64, evaluations: 1}
search: {trials: 1, select: accuracy}
