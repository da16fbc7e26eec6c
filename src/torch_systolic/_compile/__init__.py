"""`torch.compile`. All but `inductor` is imported on first need, since it imports Dynamo."""
