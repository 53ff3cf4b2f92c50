"""The back end of `torch.compile`, which turns the loops that Dynamo has unrolled into scans."""
