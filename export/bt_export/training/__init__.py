"""The one trainer, and what it shows the network."""
