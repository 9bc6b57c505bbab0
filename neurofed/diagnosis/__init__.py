"""`neurofed doctor`: why a machine cannot take part, found one layer at a time."""
