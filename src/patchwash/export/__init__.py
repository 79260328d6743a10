"""The whole cleaner as one ONNX graph."""
