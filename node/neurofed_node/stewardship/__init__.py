"""How a site stays in charge: its policy, its approvals, and its records of what it has given away."""
