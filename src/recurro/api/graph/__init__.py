"""The Graph API: graphs of tensor descriptors, which are built and then run in the caller's buffers."""
