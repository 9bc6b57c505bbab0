"""Meta-matching (He et al. 2022; Chen et al. 2024): a few labelled people borrow from models of other labels."""
