"""Who may join, ask and administer: the CA, the secrets, and the checks on each port."""
