"""Loading into running torch jobs, and saving from them. All but `writing` and `arguments` import torch."""
