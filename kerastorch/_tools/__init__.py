"""What a model can tell about itself: its summary, its weights, a good learning rate."""
