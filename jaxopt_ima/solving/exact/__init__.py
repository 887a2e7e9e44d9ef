"""What is proved: the dynamic programme, the MILP, proofs of infeasibility and lower bounds."""
