"""Takes the Graph API's descriptors to a source graph."""
