"""`make_dataloader`, which takes the arguments of zea's function and gives its batches."""
