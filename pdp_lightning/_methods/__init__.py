"""What a method is, and PDP. Formulas on plain tensors, which know nothing of the engine."""
