# The last block of a ResNet-18 on small images of Waterbirds, for one epoch: a trial for a CPU.
data: waterbirds
model: {name: timm/resnet18.a1_in1k, image_size: 64, train_layers: 1}
methods:
  erm: {training: {batch_size: 40}}  # RCSV_U draws two batches a step.
  rcsv_u: {lambda: 0.1, rho: 1e-4, gamma: 0.9}
optimizer: {name: adam, lr: 1e-3, weight_decay: 1e-4, schedule: cosine}
training: {steps: 120, batch_size: 20, evaluations: 1}
search: {trials: 1, select: worst_group}
