"""From a dataset's files to the tensors that a plan asks for."""
