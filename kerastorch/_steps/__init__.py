"""What happens to one batch: the forward pass, the loss, the metrics and the update."""
