"""A worker joins a coordinator, fetches its layers, runs StageRegistry and forwards hidden states."""
