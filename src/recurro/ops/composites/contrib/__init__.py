"""The ops that ONNX Runtime runs although no current ONNX opset has them."""
