# Linear heads on frozen DINOv2-small features of Waterbirds.
data: waterbirds
embed: {backbone: facebook/dinov2-small}
model: {name: linear}
methods:
  erm: {}
  ermrs_y: {}
  ermrs_yz: {}
  rcsv: {}
  rcsv_u: {}
optimizer: {name: sgd, lr: {loguniform: [1e-4, 1e-2]}, weight_decay: {loguniform: [1e-3, 3]}}
training: {steps: 1500, batch_size: 128}
search: {trials: 64, select: worst_group, seeds: 3}
