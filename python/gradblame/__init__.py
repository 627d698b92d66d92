"""Names the line that broke a PyTorch run's gradients."""
