# RCSV beside ERM on coloured digits. Nothing is downloaded.
data: digits
model: {name: mlp, width: 64}
methods:
  erm: {}
  rcsv:
    lambda: {loguniform: [0.1, 10], default: 1}
    rho: {loguniform: [1e-3, 1], default: 0.01}
optimizer: {name: adam, lr: {loguniform: [1e-3, 3e-2]}, weight_decay: {loguniform: [1e-5, 1e-2]}}
training: {steps: 400, batch_size: 128}
search: {trials: 16, select: worst_group, seeds: 3}
