"""The Graph API: graphs of tensor descriptors, and the plans that run them in the caller's buffers."""
