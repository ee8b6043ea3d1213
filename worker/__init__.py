"""A worker joins a coordinator, fetches its layers, runs Stages and forwards hidden states."""
