"""Image steps as torch modules: training runs them, and export puts them in the graph, always in FP32.

Unless one says otherwise, it takes floats from 0 to 1 of shape (batch, 1, rows, columns).
"""
