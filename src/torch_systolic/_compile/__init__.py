"""`torch.compile`. Only `inductor` is imported before a graph needs compiling, since the rest imports Dynamo."""
