# The last 3 of 6 layers of a MiniLM, fine-tuned on a sample of MultiNLI on a CPU.
# This encoder was trained to rank MS MARCO's passages, and on no NLI data.
data: multinli
prepare: {rows: 12000}  # null: all of them
model:
  name: cross-encoder/ms-marco-MiniLM-L6-v2
  view: mean_token
  max_tokens: 64
  train_layers: 3
methods:
  # A batch holds about 3 rows of each group, so a low gamma averages their losses over many steps.
  rcsv: {lambda: 0.5, rho: 0.1, gamma: 0.2}
  erm: {}
optimizer: {name: adamw, lr: 2e-4, schedule: linear}
training: {steps: 300, batch_size: 16, evaluations: 1}
search: {select: worst_group, seeds: 2}
