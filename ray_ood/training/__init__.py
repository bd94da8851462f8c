"""The one training loop, its checkpoint, and the TorchTrainer around it."""
