"""From the model's outputs to answers: for a slice, a series and a study."""
