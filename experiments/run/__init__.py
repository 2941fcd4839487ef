"""Running trials: in turn, in processes of their own or on a cluster, and measuring each."""
