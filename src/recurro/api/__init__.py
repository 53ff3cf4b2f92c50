"""The objects that users hold. They import the compiler late, since ONNX and LLVM are slow to import."""
